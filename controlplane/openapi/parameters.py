"""An operation's path and parameters: their plan, and the arguments that fill them."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, cast, get_args
from urllib.parse import parse_qsl, quote

from controlplane.openapi import forms
from controlplane.openapi.operations import Operation
from controlplane.openapi.schemas.graph import Schemas, Use
from controlplane.openapi.source.document import Broken, Document, Json, flag, mapping, sequence, text
from toolway.catalog.media_types import kind_of
from toolway.catalog.plan import BODY, Parameter, Place, Style
from toolway.net.addresses import HTTP_TOKEN

# Swagger has four delimiters for arrays within arrays. Ends the walk over one that holds itself.
MAX_ARRAY_LEVELS = 4

_STYLES: dict[str, tuple[Style, ...]] = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form", "cookie"),
    "querystring": ("form",),
}
_COLLECTION_FORMATS: dict[str, Style] = {
    "ssv": "spaceDelimited",
    "pipes": "pipeDelimited",
    "tsv": "tabDelimited",
}
# `{name}`, and what routers leave in: `{+name}`, `{name*}`, `{name:[0-9]{4}}`, `{name=shelves/*}`.
_VARIABLE = re.compile(r"\{((?:[^{}]|\{[^{}]*\})*)\}")
_QUERY_TEMPLATE = re.compile(r"\{[?&]([^{}]*)\}")
_TEXT: Json = {"type": "string"}
_URL_SAFE = "/%:@!$&'()*+,;="


@dataclass(slots=True)
class Argument:
    schema: Use
    required: bool


def declared(document: Document, operation: Operation) -> list[Json]:
    """The operation's parameters and those of its path, each with `name` and `in` as clean text."""
    found = {}
    for value in (*sequence(operation.item.get("parameters")), *sequence(operation.spec.get("parameters"))):
        spec = document.resolve(value)
        name, place = text(spec.get("name")), text(spec.get("in")).lower()
        if not name and place != "body":
            if flag(spec.get("required")):
                raise Broken("a required parameter has no name")
            # Exports from Postman hold its empty rows.
            continue
        if place not in (*get_args(Place), "body", "formdata"):
            raise Broken(f"the parameter {name!r} does not say where it goes (`in`)")
        clean = (
            spec if spec.get("name") == name and spec["in"] == place else spec | {"name": name, "in": place}
        )
        found[place, {"header": name.lower(), "body": ""}.get(place, name)] = clean
    document.spend(len(found))
    return list(found.values())


def swagger_style(spec: Json, default: Style) -> tuple[Style, bool]:
    given = text(spec.get("collectionFormat"))
    return _COLLECTION_FORMATS.get(given, default), given == "multi" and default == "form"


def own_schema(spec: Json) -> Json:
    """Swagger keeps a schema's keywords on the parameter, beside a `required` that is not one."""
    return {key: value for key, value in spec.items() if key != "required"}


class Parameters:
    """Reads parameters. One that many operations share is converted once."""

    def __init__(self, document: Document, schemas: Schemas) -> None:
        self._document, self._schemas = document, schemas
        self._uses: dict[int, tuple[Use, Json]] = {}

    def of(
        self, operation: Operation, specs: list[Json], taken: set[tuple[str, str]], has_body: bool
    ) -> tuple[list[str], str, list[Parameter], dict[str, Argument]]:
        """The plan's path, query and parameters, and the arguments by name."""
        in_path = {spec["name"]: spec for spec in specs if spec["in"] == "path"}
        path, query, templated = _split(operation.path, in_path)
        chosen = {("path", name): spec for name, spec in _path_variables(path, in_path).items()}
        for name, variable in templated.items():
            if variable in in_path or not any(spec["name"] in (name, variable) for spec in specs):
                chosen["query", name] = in_path.get(variable, {}) | {"name": name, "in": "query"}
        literal = {name for name, _ in parse_qsl(query)}
        for spec in specs:
            place, name = spec["in"], spec["name"]
            if place in ("header", "cookie") and not HTTP_TOKEN.fullmatch(name):
                if flag(spec.get("required")):
                    raise Broken(f"{name!r} cannot be the name of a {place}")
            elif place in _STYLES and place != "path" and (place != "query" or name not in literal):
                chosen[place, name] = spec
        chosen = {key: spec for key, spec in chosen.items() if (key[0], key[1].lower()) not in taken}
        counts = Counter([name for _, name in chosen] + [BODY] * has_body)
        parameters: list[Parameter] = []
        arguments: dict[str, Argument] = {}
        for (place, name), spec in chosen.items():
            argument = name
            while (argument in counts and (argument != name or counts[name] > 1)) or argument in arguments:
                argument += f"_{place}"
            use = self._use(spec)
            if use.broken:
                raise Broken(use.broken)
            arguments[argument] = Argument(use, place == "path" or flag(spec.get("required")))
            parameters.append(self._parameter(argument, spec, use))
        return path, query, parameters, arguments

    def _content(self, spec: Json) -> tuple[str, Json]:
        media_type, content = next(iter(mapping(spec.get("content")).items()), ("", {}))
        return media_type, self._document.resolve(content)

    def _use(self, spec: Json) -> Use:
        if id(spec) not in self._uses:
            schema = spec.get("schema", self._content(spec)[1].get("schema"))
            if schema is None:
                schema = own_schema(spec) if "type" in spec else _TEXT if spec["in"] == "path" else {}
            site = {key: spec[key] for key in ("description", "deprecated", "example") if spec.get(key)}
            example = self._document.optional(next(iter(mapping(spec.get("examples")).values()), None))
            if (value := example.get("dataValue", example.get("value"))) is not None:
                site["example"] = value
            if not spec["name"].isascii():
                # The argument is listed under an alias, which says less than the name itself.
                about = text(site.get("description")) or self._schemas.use(schema).description
                site["description"] = f"{spec['name']}: {about}" if about else spec["name"]
            self._uses[id(spec)] = self._schemas.use(site, schema), spec
        return self._uses[id(spec)][0]

    def _parameter(self, argument: str, spec: Json, use: Use) -> Parameter:
        place = cast(Place, spec["in"])
        styles = _STYLES[place]
        style: Any = spec["style"] if spec.get("style") in styles else styles[0]
        explode = flag(spec.get("explode", style in ("form", "cookie")))
        if "collectionFormat" in spec or self._document.is_swagger:
            style, explode = swagger_style(spec, styles[0])
        parameter = Parameter(argument, spec["name"], place, style, explode)
        is_verbatim = flag(spec.get("x-ms-skip-url-encoding") or spec.get("x-multi-segment"))
        parameter.spans_segments = is_verbatim and place == "path"
        # It reached paths in 3.2, and even there a slash is escaped.
        applies = place != "path" or self._document.version >= "3.2"
        parameter.allow_reserved = is_verbatim or (applies and flag(spec.get("allowReserved")))
        items = use.node.items if self._document.is_swagger else None
        while items and items.node.items and len(parameter.inner_styles) < MAX_ARRAY_LEVELS:
            given = text(items.first("collectionFormat"))
            parameter.inner_styles.append(_COLLECTION_FORMATS.get(given, "simple"))
            items = items.node.items
        media_type, content = self._content(spec)
        if kind_of(media_type) == "json":
            parameter.style = "json"
        elif place == "querystring":
            parameter.fields = forms.named_fields(use.node, mapping(content.get("encoding")))
        return parameter


def _split(key: str, in_path: dict[str, Json]) -> tuple[list[str], str, dict[str, str]]:
    """A key of `paths` as the plan's path, its fixed query, and the query names that variables fill.

    Documents add a query or a fragment to a key to hold two operations on one path.
    """
    templated = {
        name: name for names in _QUERY_TEMPLATE.findall(key) for name in re.findall(r"[^,*]+", names)
    }
    key = _QUERY_TEMPLATE.sub("", key.strip())
    key = re.sub(r"(?<=/):(\w+)", lambda found: f"{{{found[1]}}}" if found[1] in in_path else found[0], key)
    variables = _VARIABLE.findall(key)
    # With its variables set aside, a ? or # in the key is what it seems.
    path, _, query = _VARIABLE.sub("\0", key.replace("\0", "")).partition("#")[0].partition("?")
    pieces = ("/" + path.removeprefix("/")).split("\0")
    if any(segment in (".", "..") for segment in path.split("/")):
        raise Broken("its path has a . or .. segment")
    plan = [quote(pieces[0], _URL_SAFE)]
    for piece in pieces[1:]:
        plan += [variables.pop(0), quote(piece, _URL_SAFE)]
    fixed = []
    for pair in filter(None, query.split("&")):
        if "\0" in pair:
            variable, variables = variables[0], variables[pair.count("\0") :]
            templated[pair.partition("=")[0].replace("\0", variable)] = variable
        else:
            fixed.append(quote(pair, _URL_SAFE))
    return plan, "&".join(fixed), templated


def _path_variables(path: list[str], in_path: dict[str, Json]) -> dict[str, Json]:
    """Gives each variable of `path` its plain name. One that is not declared is taken for a string."""
    by_lower_case = {name.lower(): spec for name, spec in in_path.items()}
    found = {}
    for at in range(1, len(path), 2):
        variable = path[at]
        name = variable if variable in in_path else re.split("[:=]", variable)[0].strip("+*?.; ")
        if not name:
            raise Broken("its path has a variable without a name")
        spec = in_path.get(name) or by_lower_case.get(name.lower()) or {"name": name, "in": "path"}
        if re.search(r"^[+*]|[+*]$|:path$|=.*/", variable) and not re.search(r":.*[^.][+*]$", variable):
            spec = spec | {"x-multi-segment": True}
        path[at] = spec["name"]
        found[spec["name"]] = spec
    return found
