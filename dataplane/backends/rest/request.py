"""Builds an HTTP request from a plan and canonical arguments."""

from typing import Any

from dataplane.backends.rest import bodies, styles
from dataplane.backends.rest.styles import escape
from dataplane.errors import Refused
from toolway.catalog.plan import BODY, Parameter, Plan

# The path with its query, the headers with lower-case names, and the body.
Built = tuple[str, dict[str, str], bytes | None]


class Requests:
    """One operation's requests. All that the arguments do not change is worked out once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._in_path = {each.name: each for each in plan.parameters if each.place == "path"}
        self._others = {each.argument: each for each in plan.parameters if each.place != "path"}
        self._nested = [each for each in plan.parameters if each.inner_styles]
        self._prefixes = {each.argument: escape(each.name) + "=" for each in plan.parameters}
        self._headers = {"accept-encoding": "gzip"} | ({"accept": plan.accept} if plan.accept else {})
        # What the keys of an object must not be called, in any case, since many backends ignore it.
        names = [each.name for each in plan.parameters if each.place in ("query", "cookie")]
        names += [pair.partition("=")[0] for pair in plan.query.split("&")]
        names += [key.name for key in (plan.key, *plan.named_keys.values()) if key]
        self._names = {name.casefold() for name in names if name}

    def build(self, arguments: dict[str, Any]) -> Built:
        plan, headers, content = self.plan, self._headers.copy(), None
        query = [plan.query] if plan.query else []
        cookies: list[str] = []
        for each in self._nested:
            flat = styles.flattened(each.argument, arguments.get(each.argument), each.inner_styles)
            arguments = arguments | {each.argument: flat}
        for argument, value in arguments.items():
            parameter = self._others.get(argument)
            if parameter is None:
                if argument == BODY and plan.body:
                    content, headers["content-type"] = bodies.write(plan.body, value)
            elif value is None:
                continue
            elif parameter.place == "header":
                # As in a query, an empty array or object is no value.
                if (text := styles.in_header(parameter, value)) or type(value) is str:
                    headers[parameter.name.lower()] = text
            elif parameter.place == "cookie":
                cookies += self._pairs(parameter, value)
            elif parameter.place == "querystring":
                query += self._whole_query(parameter, value)
            elif type(value) is str and parameter.style == "form" and not parameter.allow_reserved:
                query.append(self._prefixes[argument] + escape(value))
            else:
                query += self._pairs(parameter, value)
        if cookies:
            add_cookie(headers, "; ".join(cookies))
        path = self._path(arguments) if self._in_path else plan.path[0]
        return f"{path}?{'&'.join(query)}" if query else path, headers, content

    def _path(self, arguments: dict[str, Any]) -> str:
        pieces = self.plan.path.copy()
        for at in range(1, len(pieces), 2):
            parameter = self._in_path[pieces[at]]
            pieces[at] = text = styles.in_path(parameter, arguments.get(parameter.argument))
            if parameter.spans_segments and pieces[at - 1].endswith("/"):
                pieces[at] = text = text.lstrip("/")
            if not text:
                raise Refused(f"{parameter.argument!r} is part of the path, so it cannot be empty.")
        path = "".join(pieces)
        # No spelling of these survives a server's normalising, and the call would reach another resource.
        if "/." in path and not {".", ".."}.isdisjoint(path.split("/")):
            names = " or ".join(repr(each.argument) for each in self._in_path.values())
            raise Refused(f"{names} makes a path segment of only . or .., which cannot be sent.")
        return path

    def _pairs(self, parameter: Parameter, value: Any) -> list[str]:
        escaped: styles.Escape = styles.escape_in_query if parameter.allow_reserved else escape
        escaped = styles.in_cookie if parameter.style == "cookie" else escaped
        written = []
        for key, text in styles.pairs(parameter.name, value, parameter.style, parameter.explode, escaped):
            styles.check_own(key.casefold(), parameter.name.casefold(), self._names)
            is_declared_cookie = parameter.place == "cookie" and key == parameter.name
            written.append(f"{key if is_declared_cookie else escape(key)}={text}")
        return written

    def _whole_query(self, parameter: Parameter, value: Any) -> list[str]:
        if parameter.style == "json" or type(value) is not dict:
            return [escape(styles.as_json(value) if parameter.style == "json" else styles.scalar(value))]
        written = []
        for key, text in styles.form(value, parameter.fields):
            styles.check_own(key.casefold(), parameter.name.casefold(), self._names)
            written.append(f"{escape(key)}={text}")
        return written


def add_cookie(headers: dict[str, str], cookie: str) -> None:
    """It goes first, which is the one that servers read when a name repeats."""
    headers["cookie"] = f"{cookie}; {headers['cookie']}" if "cookie" in headers else cookie
