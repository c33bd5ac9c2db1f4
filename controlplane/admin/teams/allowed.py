"""The kinds and fields that an editor may write. Everything that is not listed here is an owner's."""

from typing import Any

from controlplane.api.roles import Scope
from controlplane.state.secret_fields import children

_COMMON = {"name", "etag", "metadata"}
# By message. A field that holds a message needs that message listed too.
_FIELDS = {
    "Backend": "description urls openapi files overlays server_variables output_schemas refresh changes "
    "credential discovery_credential openapi_credential headers api_keys tls transport revision isolation "
    "timeout max_timeout idle_timeout max_calls max_queue max_result include exclude tools trust_hints",
    "BackendTls": "ca cert key",
    "ToolFilter": "names tags paths methods",
    "ToolOverride": "description read_only destructive idempotent fixed hidden select",
    "Credential": "bearer basic api_key header client_credentials user_secret oauth google_service_account",
    "BasicCredential": "username password",
    "HeaderCredential": "value",
    "UserSecret": "send_as header instructions",
    "OAuthClient": "issuer token_url authorization_url revocation_url registration_url metadata_issuer "
    "client_id client_secret client_auth scopes resource audience params ca private_key key_id certificate",
    "GoogleServiceAccount": "key scopes subject audience",
    "Policy": "subjects allow deny when scopes message expires in_advance",
    "Toolset": "tools pinned_for exclude description in_advance",
    "Limit": "subjects tools rate burst concurrency per across in_advance",
    "Approval": "subjects tools when by expires in_advance",
    "Guard": "subjects tools inspect find patterns fields action in_advance",
    "RewriteRule": "pattern words origin backend",
    "Prerequisite": "tool requires argument remove",
}
FIELDS = {message: _COMMON.union(names.split()) for message, names in _FIELDS.items()}
# These hold nothing that the list could refuse.
_PLAIN = ("Secret", "Metadata")

# The kinds that an editor may write, each with its fields that name tools.
TOOL_FIELDS = {
    "backends": (),
    "policies": ("allow", "deny"),
    "toolsets": ("tools",),
    "limits": ("tools",),
    "approvals": ("tools",),
    "guards": ("tools",),
    "rewrite_rules": (),
    "prerequisites": ("tool", "requires"),
}


def is_within(scope: Scope, kind: str, name: str) -> bool:
    """Whether an admin with this scope sees the resource."""
    return scope.is_everything or (kind in TOOL_FIELDS and name in scope)


def why_not_named(scope: Scope, kind: str, name: str) -> str:
    """Why an editor may write no resource of this kind and name, or nothing."""
    if kind not in TOOL_FIELDS:
        return f"only an owner may write {kind}."
    return "" if name in scope else f"its name is outside your scope, which is {scope}."


def why_not(scope: Scope, kind: str, resource: Any) -> str:
    """Why an editor may not write this resource, or nothing."""
    if reason := why_not_named(scope, kind, resource.name):
        return reason
    for path, part in (("", resource), *children(resource)):
        for field, _ in () if part.DESCRIPTOR.name in _PLAIN else part.ListFields():
            if field.name not in FIELDS.get(part.DESCRIPTOR.name, ()):
                return f"only an owner may set `{f'{path}.{field.name}'.lstrip('.')}`."
    # Without a backend, a rule's words would steer everyone's searches.
    if kind == "rewrite_rules" and not scope.covers(f"{resource.backend or '*'}__*"):
        return f"it needs a `backend` within your scope, which is {scope}."
    for field in TOOL_FIELDS[kind]:
        value = getattr(resource, field)
        # A rule without `tools` is about every tool.
        patterns = [value] if isinstance(value, str) else value
        if field == "tools" and not patterns and not scope.is_everything:
            return f"it needs `tools`, and they must be within your scope, which is {scope}."
        for pattern in patterns:
            if not scope.covers(pattern):
                return f"{field}: {pattern[:100]!r} reaches beyond your scope, which is {scope}."
    return ""
