"""Refuses a resource that cannot work, saying which field to change. No message quotes a secret."""

import functools
import re
from typing import Any
from urllib.parse import SplitResult, urlsplit

import jmespath
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from jmespath.exceptions import JMESPathError

from controlplane.state.credential_checks import check_aws, check_google, check_oauth_client, check_variable
from controlplane.state.secret_fields import children, secrets_in
from toolway import policy
from toolway.cluster.backend_fields import APPLIES_TO
from toolway.documents import check_size
from toolway.errors import UserError, nearest
from toolway.net.addresses import HTTP_TOKEN
from toolway.net.headers import CONNECTION_HEADERS, CREDENTIAL_HEADERS, MCP_HEADERS
from toolway.net.url_secrets import shown
from toolway.oauth.http import is_secure
from toolway.oauth.per_user import CALLER_TOKEN_KINDS, PER_USER_KINDS
from toolway.secrets.stand_ins import is_stand_in
from toolway.v1 import common_pb2
from toolway.v1.backend_pb2 import Backend, BackendTls
from toolway.v1.credential_pb2 import Credential, OAuthClient
from toolway.v1.knowledge_pb2 import Prerequisite, RewriteRule
from toolway.v1.oversight_pb2 import Guard

# Backends and toolsets are path segments, and a backend's name starts each of its tools' names.
ENDPOINT_NAME = re.compile(r"[a-z][a-z0-9-]{0,31}")
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,252}")
# Without documents. Every member holds every resource in memory.
MAX_RESOURCE_BYTES = 4 * 1024 * 1024
# More often than this, refreshing would keep a backend and the control plane busy for nothing.
MIN_REFRESH_SECONDS = 1
# A smaller result budget would have no room for a held result's id, outline and advice.
MIN_RESULT_BYTES = 2_000

_AUTHORITY = re.compile(r"([\w.-]+|\[[\w:.%]+\])(:\d*)?")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_OWN_HEADERS = CONNECTION_HEADERS | MCP_HEADERS
_NEVER_FORWARDED = _OWN_HEADERS | CREDENTIAL_HEADERS | {"content-type"}
_KIND_WORDS = {"openapi": "`openapi`", "mcp": "only `urls`", "command": "`command`"}


def kind_of(backend: Backend) -> str:
    return "openapi" if backend.openapi else "command" if backend.command else "mcp"


def has_document_url(backend: Backend) -> bool:
    return backend.openapi.lower().startswith(("http://", "https://"))


def check_name(kind: str, name: str) -> None:
    if not name:
        raise UserError("name: it needs one.")
    if kind in ("backends", "toolsets"):
        if not ENDPOINT_NAME.fullmatch(name):
            raise UserError("name: use lower-case letters, digits and hyphens, a letter first, at most 32.")
    elif not NAME.fullmatch(name):
        raise UserError("name: use letters, digits and `_.@+-`, a letter or digit first, at most 253.")


def check(resource: Message) -> None:
    """Takes the resource with its secrets in plain form."""
    for path, part in (("", resource), *children(resource)):
        for field, choices in _choices(part.DESCRIPTOR):
            if (value := getattr(part, field)) and value not in choices:
                where = f"{path}.{field}".lstrip(".")
                raise UserError(
                    f"{where}: {value!r} is not one of {', '.join(choices)}.{nearest(value, choices)}"
                )
    size = resource.ByteSize()
    if isinstance(resource, Backend):
        in_files = sum(len(name) + len(data) for name, data in resource.files.items())
        # The compiler counts only the files that the document names, but all are stored.
        check_size(name="`files`", size=in_files, files=len(resource.files))
        size -= in_files
    if size > MAX_RESOURCE_BYTES:
        raise UserError(f"it has {size} bytes, and a resource may have at most {MAX_RESOURCE_BYTES}.")
    if isinstance(resource, Backend):
        _check_backend(resource)
    elif isinstance(resource, RewriteRule):
        _check_rule(resource)
    elif isinstance(resource, Prerequisite):
        _check_prerequisite(resource)
    else:
        if isinstance(resource, Guard) and resource.url:
            _check_url("url", resource.url)
        checked: Any = resource
        policy.check(checked)


@functools.cache
def _choices(message: Descriptor) -> list[tuple[str, list[str]]]:
    option: Any = common_pb2.choices
    found = ((field.name, list(field.GetOptions().Extensions[option])) for field in message.fields)
    return [(name, choices) for name, choices in found if choices]


def _check_backend(backend: Backend) -> None:
    if not (backend.openapi or backend.urls or backend.command):
        raise UserError(
            "it needs `openapi` (a REST service), `urls` (an MCP server) or `command` (one on stdio)."
        )
    if backend.openapi and backend.command:
        raise UserError("give `openapi` or `command`, not both.")
    kind = kind_of(backend)
    for field, _ in backend.ListFields():
        if kind not in APPLIES_TO.get(field.name, (kind,)):
            raise UserError(f"{field.name}: this does not apply to a backend with {_KIND_WORDS[kind]}.")
    for field, patterns in () if backend.openapi else backend.exclude.ListFields():
        if field.name != "names":
            raise UserError(
                f"exclude.{field.name}: {patterns[0]!r} can match no tool of an MCP server. Use `names`."
            )
    for index, url in enumerate(backend.urls):
        _check_url(f"urls[{index}]", url)
        if backend.openapi and ("?" in url or "#" in url):
            raise UserError(f"urls[{index}]: paths are added to it, so it cannot have a query or a fragment.")
    if len(set(backend.urls)) < len(backend.urls):
        raise UserError("urls: a replica is listed twice.")
    if has_document_url(backend):
        _check_url("openapi", backend.openapi)
    if backend.files and (has_document_url(backend) or backend.openapi not in backend.files):
        raise UserError(
            f"openapi: with `files` it must be one of their keys, and {backend.openapi!r} is not."
        )
    _check_command(backend)
    _check_headers(backend)
    _check_durations(backend)
    _check_selects(backend)
    if 0 < backend.max_result < MIN_RESULT_BYTES:
        raise UserError(f"max_result: it counts bytes, and must be at least {MIN_RESULT_BYTES}.")
    _check_tls(backend.tls)
    check_variable(backend)
    for field_name in ("credential", "discovery_credential", "openapi_credential"):
        if backend.HasField(field_name):
            _check_credential(field_name, getattr(backend, field_name), backend)
    if backend.isolation == "shared" and backend.credential.WhichOneof("kind") in PER_USER_KINDS:
        raise UserError("isolation: users who have credentials of their own cannot share one session.")
    if backend.relay and not backend.workers:
        raise UserError("relay: it needs `workers`, to select the edge workers that get the calls.")
    if backend.relay and backend.credential.WhichOneof("kind") in CALLER_TOKEN_KINDS:
        raise UserError(
            "relay: its `credential` needs the caller's token, which never goes to an edge worker."
        )
    for label, value in backend.workers.items():
        if not label or not value:
            raise UserError("workers: each label needs a name and a value.")


def _check_selects(backend: Backend) -> None:
    for name, override in backend.tools.items():
        try:
            jmespath.compile(override.select or "@")
        except (JMESPathError, RecursionError) as error:
            raise UserError(
                f"tools.{name}.select: it is not JMESPath, such as items[].name. {error}"
            ) from None


def _check_url(path: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and _is_host(parts)
    except ValueError:
        usable = False
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise UserError(f"{path}: a URL must not hold a user or password. Use `credential`.")
    if not usable or not url.isprintable() or url != url.strip():
        raise UserError(f"{path}: {shown(url)[:200]!r} is not a URL such as https://host:port/path.")


def _is_host(parts: SplitResult) -> bool:
    """Raises ValueError for a name with an empty or overlong label."""
    return bool(_AUTHORITY.fullmatch(parts.netloc) and (parts.hostname or "").encode("idna"))


def _check_command(backend: Backend) -> None:
    if backend.command and not backend.command[0].strip():
        raise UserError("command: its first item must be the program.")
    if any("\0" in text for text in (*backend.command, backend.cwd)):
        raise UserError("command: it holds a NUL character.")
    for name, secret in backend.env.items():
        if not name or "=" in name or "\0" in name + secret.value:
            raise UserError(f"env: {name.partition('=')[0]!r} is not a usable variable.")


def _check_headers(backend: Backend) -> None:
    for name, secret in backend.headers.items():
        _check_header_name("headers", name)
        _check_header_value(f"headers.{name}", secret.value)
    if len({name.lower() for name in backend.headers}) < len(backend.headers):
        raise UserError("headers: two names differ only in case.")
    for name, secret in backend.api_keys.items():
        _check_header_value(f"api_keys.{name}", secret.value)
    for name in backend.forward_headers:
        if name.lower() in _NEVER_FORWARDED:
            raise UserError(f"forward_headers: a caller's {name} never goes to a backend.")
        _check_header_name("forward_headers", name)


def _check_header_name(path: str, name: str) -> None:
    if not HTTP_TOKEN.fullmatch(name):
        raise UserError(f"{path}: {name.partition(':')[0][:100]!r} must be a header's name alone.")
    if name.lower() in _OWN_HEADERS:
        raise UserError(f"{path}: the gateway sets {name} itself.")


def _check_header_value(path: str, value: str) -> None:
    if _CONTROL.search(value):
        raise UserError(f"{path}: the value holds a line break or another control character.")


def _check_durations(backend: Backend) -> None:
    for field in ("timeout", "max_timeout", "idle_timeout"):
        if backend.HasField(field) and getattr(backend, field).ToNanoseconds() <= 0:
            raise UserError(f"{field}: it must be longer than zero.")
    if 0 < backend.max_timeout.ToNanoseconds() < backend.timeout.ToNanoseconds():
        raise UserError("max_timeout: it must not be shorter than `timeout`.")
    refresh = backend.refresh.ToNanoseconds() / 1e9
    if refresh and refresh < MIN_REFRESH_SECONDS:
        raise UserError(f"refresh: it must be at least {MIN_REFRESH_SECONDS}s, or 0s for never.")
    if refresh and backend.openapi and not has_document_url(backend):
        raise UserError(
            "refresh: only a document with a URL can be read again. Apply a changed file instead."
        )


def _check_tls(tls: BackendTls) -> None:
    if tls.HasField("cert") != tls.HasField("key"):
        raise UserError("tls: give `cert` and `key` together.")
    if tls.HasField("ca"):
        _certificates("tls.ca", tls.ca.value)
    if tls.HasField("key") and not is_stand_in(tls.cert.value) and not is_stand_in(tls.key.value):
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        certificate = _certificates("tls.cert", tls.cert.value)[0]
        try:
            key = load_pem_private_key(tls.key.value.encode(), None)
        except (TypeError, ValueError):
            raise UserError("tls.key: this is not an unencrypted PEM private key.") from None
        if key.public_key() != certificate.public_key():
            raise UserError("tls.key: this is not the key of `tls.cert`.")


def _certificates(path: str, pem: str) -> list[Any]:
    from cryptography.x509 import load_pem_x509_certificates

    try:
        return [] if is_stand_in(pem) else load_pem_x509_certificates(pem.encode())
    except ValueError:
        raise UserError(f"{path}: this holds no PEM certificate.") from None


def _check_credential(path: str, credential: Credential, backend: Backend) -> None:
    kind = credential.WhichOneof("kind")
    if kind is None:
        raise UserError(
            f"{path}: give one of {', '.join(field.name for field in credential.DESCRIPTOR.fields)}."
        )
    if kind in PER_USER_KINDS and path != "credential":
        raise UserError(f"{path}: `{kind}` needs a caller, and here there is none.")
    for where, secret in secrets_in(credential).items():
        if where.endswith((".ca", ".certificate")):
            _certificates(f"{path}.{where}", secret.value)
        elif where.endswith((".private_key", ".key")):
            # The kind's own check reads it.
            continue
        elif secret.value or where == "basic.password":
            _check_header_value(f"{path}.{where}", secret.value)
        else:
            raise UserError(f"{path}.{where}: the secret is empty.")
    if kind == "bearer" and credential.bearer.value.lower().startswith("bearer "):
        raise UserError(f"{path}.bearer: give the token alone. The gateway puts `Bearer` before it.")
    if kind == "header":
        _check_header_name(f"{path}.header.name", credential.header.name)
        if not credential.header.HasField("value"):
            raise UserError(f"{path}.header: it needs a `value`.")
    elif kind == "basic" and ":" in credential.basic.username:
        raise UserError(f"{path}.basic.username: it cannot hold a colon.")
    elif kind == "user_secret" and credential.user_secret.header:
        _check_header_name(f"{path}.user_secret.header", credential.user_secret.header)
    elif kind == "aws":
        check_aws(f"{path}.aws", credential.aws)
    elif kind == "google_service_account":
        check_google(f"{path}.{kind}", credential.google_service_account)
    elif isinstance(client := getattr(credential, kind), OAuthClient):
        _check_oauth_urls(f"{path}.{kind}", client)
        check_oauth_client(f"{path}.{kind}", client, backend, interactive=kind == "oauth")


def _check_oauth_urls(path: str, client: OAuthClient) -> None:
    for field in ("issuer", "token_url", "authorization_url", "revocation_url", "registration_url"):
        if url := getattr(client, field):
            _check_url(f"{path}.{field}", url)
            if not is_secure(url):
                raise UserError(f"{path}.{field}: tokens travel only over HTTPS, or on loopback.")


def _check_rule(rule: RewriteRule) -> None:
    import re2

    if not rule.pattern.strip() or not rule.words.strip():
        raise UserError("it needs a `pattern` and `words`.")
    if "\b" in rule.pattern:
        raise UserError("pattern: it holds a backspace. In YAML, put a pattern in single quotes.")
    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(rule.pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise UserError(f"pattern: this is not RE2: {cause}.") from None


def _check_prerequisite(edge: Prerequisite) -> None:
    if not edge.tool or not edge.requires:
        raise UserError("it needs `tool` and `requires`.")
    if edge.tool == edge.requires:
        raise UserError("a tool cannot require itself.")
