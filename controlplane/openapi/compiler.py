"""Compiles a document's operations into tools, one by one, so that a bad one costs only itself."""

import gc
import re
from collections import Counter
from collections.abc import Mapping

import msgspec

from controlplane.openapi import definitions, prose
from controlplane.openapi.bodies import Bodies
from controlplane.openapi.operations import Operation, Servers, operations
from controlplane.openapi.parameters import Argument, Parameters, declared
from controlplane.openapi.replies import Replies, link_of
from controlplane.openapi.schemas.graph import Schemas
from controlplane.openapi.security import Security
from controlplane.openapi.source.document import Broken, Document, TooMuchExpansion, mapping, text
from toolway.catalog import Catalog, Outline, Tool
from toolway.catalog.aliases import aliases_of, with_hash
from toolway.catalog.plan import BODY, Plan
from toolway.catalog.shaping import ToolSettings, unused_exclusions, unused_overrides
from toolway.errors import UserError
from toolway.net.addresses import origin_of
from toolway.v1.backend_pb2 import Backend

# Bounds a catalog, which every worker holds. Microsoft Graph's beta document has about 30,000.
MAX_OPERATIONS = 50_000
# One listed definition, so that a few tools cannot fill a model's context.
DEFINITION_BYTES = 16 * 1024
# What describe_tool gives of a tool that the budget cut, and the most that a catalog spends on that.
DETAIL_BYTES = 64 * 1024
CATALOG_DETAIL_BYTES = 128 * 1024 * 1024


def compile_document(
    backend: Backend,
    root: str,
    files: Mapping[str, bytes],
    previous: Catalog | None = None,
    *,
    applied_over: Catalog | None = None,
) -> Catalog:
    """Raises `UserError` if nothing can be mounted.

    `previous` is the catalog that a refresh replaces, and `applied_over` the one that an apply does.
    The operations of either keep their names.
    """
    # The collector would walk the whole growing document again and again, and find nothing to free.
    gc.disable()
    try:
        return _compile(backend, Document(root, files, backend.overlays), previous, previous or applied_over)
    finally:
        gc.enable()


def _compile(
    backend: Backend, document: Document, previous: Catalog | None, named: Catalog | None
) -> Catalog:
    skipped: list[str] = []
    found = list(operations(document, skipped))
    sources = _sources(found, named)
    shapes = [ToolSettings(backend, source, *_spellings(source)) for source in sources]
    unused = unused_overrides(backend, shapes, sources)
    if unused and not previous:
        raise UserError(unused[0])
    unused += unused_exclusions(
        backend,
        strict=not previous,
        names={name for shape in shapes for name in shape.known_as},
        tags={tag for operation in found for tag in operation.tags},
        paths={operation.path for operation in found},
        methods={operation.method.upper() for operation in found},
    )
    mounted = [
        (operation, source, shape)
        for operation, source, shape in zip(found, sources, shapes, strict=True)
        if shape.mounted(operation.tags, operation.path, operation.method)
    ]
    if len(mounted) > MAX_OPERATIONS:
        raise UserError(f"{document.name} has over {MAX_OPERATIONS:,} operations; pick some with `include`")
    if found and not mounted:
        raise UserError(
            f"`include` and `exclude` leave none of the {len(found)} operations of {document.name}"
        )
    compiler = _Compiler(document, backend, mounted)
    tools = []
    for (operation, source, shape), name in zip(mounted, _names(mounted, previous, named), strict=True):
        try:
            tools.append(compiler.tool(operation, shape, name))
        except RecursionError:
            skipped.append(f"{source} ({operation.label}): a value in it is nested too deeply")
        except (Broken, UserError) as error:
            # At an apply the admin is there to mend the config. At a refresh the document has changed.
            if isinstance(error, TooMuchExpansion if previous else UserError):
                raise
            skipped.append(f"{source} ({operation.label}): {error}")
    if skipped and not tools:
        raise UserError(f"no operation of {document.name} can be mounted. {skipped[0]}")
    info = mapping(document.root.get("info"))
    catalog = Catalog(
        title=prose.shorten(text(info.get("title")), 200),
        description=prose.shorten(text(info.get("summary")) or text(info.get("description")), 1_024),
        urls=[url.rstrip("/") for url in backend.urls] or compiler.servers[:1],
        origins=sorted({origin_of(url) for url in compiler.servers}),
        skipped=skipped + unused + document.idle_actions,
        tools=tools,
    )
    if previous:
        _check_refresh(backend, catalog, previous)
    return catalog


def _check_refresh(backend: Backend, catalog: Catalog, previous: Catalog) -> None:
    if previous.tools and not catalog.tools:
        raise UserError("the document now has no operations")
    has_secrets = backend.HasField("credential") or backend.headers or backend.tls.HasField("cert")
    moved = sorted(set(catalog.origins) - set(previous.origins))
    if moved and (has_secrets or backend.api_keys or backend.forward_headers or backend.assert_identity):
        raise UserError(f"the document now sends the credential to {moved[0]}; set `urls` to allow that")


def _sources(found: list[Operation], previous: Catalog | None) -> list[str]:
    """A unique name for each operation. A shared one stays with its holder, or goes to the first."""
    counts = Counter(operation.given_name for operation in found)
    holders: dict[str, str] = {}
    hashed = {tool.source for tool in previous.tools} if previous else set()
    for tool in previous.tools if previous else ():
        if counts[tool.source] > 1:
            outline = msgspec.msgpack.decode(tool.outline, type=Outline)
            holders[tool.source] = f"{outline.method} {outline.path}"
    sources = []
    for operation in found:
        name, other = operation.given_name, with_hash(operation.given_name, operation.label)
        keeps = other not in hashed and holders.setdefault(name, operation.label) == operation.label
        sources.append(name if keeps else other)
    return sources


def _names(
    mounted: list[tuple[Operation, str, ToolSettings]], previous: Catalog | None, named: Catalog | None
) -> list[str]:
    holders: dict[str, str] = {}
    for _, source, shape in mounted:
        if shape.name and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", shape.name):
            raise UserError(f"tools.{shape.key}.name: use up to 64 letters, digits, _ and -, a letter first")
        if shape.name and holders.setdefault(shape.name, source) != source:
            raise UserError(f"tools.{shape.key}.name: another tool is named {shape.name!r}")
    # A name that needs no change goes to its owner before one that only looks like it once made safe.
    own = {source: source for _, source, shape in mounted if not shape.name}
    if not previous and (clashes := sorted(holders.keys() & own.keys())):
        raise UserError(f"tools.{holders[clashes[0]]}.name: another tool is named {clashes[0]!r}")
    holders = own | {tool.name: tool.source for tool in (named.tools if named else ())} | holders
    names = []
    for _, source, shape in mounted:
        name = shape.name or _stored_name(source, holders) or prose.tool_name(source)
        names.append(name if holders.setdefault(name, source) == source else with_hash(name, source))
    return names


def _spellings(source: str) -> tuple[str, str]:
    """An operation's name as a tool, and that name with an underscore for each letter outside ASCII."""
    return prose.tool_name(source), prose.tool_name(source, transliterate=False)


def _stored_name(source: str, holders: dict[str, str]) -> str:
    """A name that was stored with underscores in place of another script's letters stays as it is."""
    if source.isascii():
        return ""
    name = prose.tool_name(source, transliterate=False)
    return next((each for each in (name, with_hash(name, source)) if holders.get(each) == source), "")


class _Compiler:
    def __init__(
        self, document: Document, backend: Backend, mounted: list[tuple[Operation, str, ToolSettings]]
    ) -> None:
        schemas = Schemas(document)
        self._document, self._backend = document, backend
        self._parameters, self._bodies = Parameters(document, schemas), Bodies(document, schemas)
        self._replies, self._security = Replies(document), Security(document, backend)
        self._servers = None if backend.urls else Servers(document, backend.server_variables)
        self._definitions = definitions.Definitions()
        with_bodies = sum(operation.method in ("POST", "PUT", "PATCH") for operation, _, _ in mounted)
        self._detail_bytes = min(DETAIL_BYTES, CATALOG_DETAIL_BYTES // max(with_bodies, 1))
        self._sources = {
            key: source for op, source, _ in reversed(mounted) for key in (op.given_name, op.label)
        }
        # The base URLs that the document gave to the tools so far.
        self.servers: list[str] = []

    def tool(self, operation: Operation, shape: ToolSettings, name: str) -> Tool:
        plan, arguments = self._request(operation)
        reply = self._replies.of(operation)
        plan.accept, plan.reply_headers = reply.accept, reply.headers
        aliases = aliases_of(arguments)
        omit = self._hide(shape, arguments, aliases)
        listed_as = {own: alias for alias, own in aliases.items()}
        listed = {listed_as.get(own, own): each for own, each in arguments.items() if own not in shape.hidden}
        description = prose.shorten(shape.description, definitions.DESCRIPTION_CHARACTERS)
        hints = shape.hints(definitions.hints_of(operation.method))
        head = {"description": description or definitions.description_of(operation), "annotations": hints}
        if not operation.given_name.isascii():
            head["title"] = prose.shorten(operation.given_name, prose.NAME_CHARACTERS)
        output = (
            reply.schema if self._backend.output_schemas and reply.is_certain and not shape.select else None
        )
        has_detail = self._detail_bytes > DEFINITION_BYTES
        definition, cut = self._definitions.write(
            head, listed, omit, output, DEFINITION_BYTES, has_detail=has_detail
        )
        tool = shape.tool(name, hints, definition)
        if cut and has_detail:
            tool.detail, _ = self._definitions.write(head, listed, omit, output, self._detail_bytes)
        if self._servers:
            server = self._servers.of(operation)
            self.servers += [server] * (server not in self.servers)
            plan.server = server * (server != self.servers[0])
        links = [link for spec in reply.links if (link := link_of(spec, self._sources))]
        outline = Outline(
            plan.method, operation.path, operation.tags, *self._replies.outline(reply.schema), links
        )
        tool.reply_shape = self._replies.shape(reply.schema)
        tool.aliases, tool.unchecked = aliases, not shape.validate
        tool.plan, tool.outline = msgspec.msgpack.encode(plan), msgspec.msgpack.encode(outline)
        self._document.spend(sum(map(len, (definition, tool.detail, tool.plan, tool.outline))) // 64)
        return tool

    def _request(self, operation: Operation) -> tuple[Plan, dict[str, Argument]]:
        specs = declared(self._document, operation)
        body = self._bodies.of(operation, specs)
        taken = self._security.taken(operation)
        path, query, parameters, arguments = self._parameters.of(operation, specs, taken, body is not None)
        plan = Plan(operation.method, path, query, parameters, key=self._security.key_place(operation))
        plan.named_keys = self._security.named_keys(operation)
        if body:
            plan.body, arguments[BODY] = body
        return plan, arguments

    def _hide(
        self, shape: ToolSettings, arguments: dict[str, Argument], aliases: dict[str, str]
    ) -> tuple[str, ...]:
        """Checks what the config hides, and gives the body's properties among it."""
        if not shape.hidden:
            return ()
        shape.hidden = tuple(dict.fromkeys(aliases.get(name, name) for name in shape.hidden))
        shape.fixed = {aliases.get(name, name): value for name, value in shape.fixed.items()}
        required = [name for name, argument in arguments.items() if argument.required]
        fields = {}
        if BODY in arguments:
            node = arguments[BODY].schema.node
            fields = {f"{BODY}.{name}": name for name in node.every_property()}
            required += [f"{BODY}.{name}" for name in node.required]
        shape.check_arguments([*arguments, *fields], required)
        return tuple(fields[name] for name in shape.hidden if name not in arguments)
