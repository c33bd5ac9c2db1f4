"""Backends whose credential differs by user: what workers and control planes agree on."""

from collections.abc import Iterable

import msgspec

from toolway.catalog import Catalog, Tool
from toolway.errors import UserError
from toolway.net.addresses import origin_of
from toolway.oauth.client import Client
from toolway.v1.backend_pb2 import Backend
from toolway.v1.credential_pb2 import UserSecret

# Kinds of credential that a user hands in once, and the control plane keeps.
STORED_KINDS = ("user_secret", "oauth")
# Kinds that send the caller's own token to an authorization server.
CALLER_TOKEN_KINDS = ("token_exchange", "on_behalf_of")
PER_USER_KINDS = (*STORED_KINDS, *CALLER_TOKEN_KINDS)
# On a worker, this and a backend's name make the redirect URI for its authorization server.
CALLBACKS = "/oauth/callback/"
# How long a link to connect an account works, and then the code that confirms it.
CONNECT_SECONDS = 600
# Servers refuse longer headers.
MAX_SECRET_CHARACTERS = 8192


class Grant(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One user's credential for one backend. Part of the stored format, in MessagePack."""

    # Stays the same while the token is renewed.
    id: str
    # The access token, or the user's secret.
    token: str
    # Where it may be sent: see `origins_of`.
    origins: list[str]
    # The authorization server that gave it. Empty for a user's secret.
    server: str = ""
    refresh_token: str = ""
    # Seconds since the epoch, or 0 for never.
    renew: float = 0
    expires: float = 0
    # Until when one worker has the sole right to spend the refresh token.
    claimed_until: float = 0
    # Random, so that two workers' claims are never taken for one write that was repeated.
    claim: str = ""
    # The client that it was given to, if the gateway registered one by itself.
    client_id: str = ""
    client_secret: str = ""
    client_auth: str = ""
    # The scopes that were granted or, if the server did not say, asked for.
    scopes: list[str] = []
    # What the server calls the account, such as its email address. It is only shown.
    account: str = ""
    # The backend answered 401 to it, and has accepted it for no call since.
    is_rejected: bool = False
    # In a pending record: the hash of the code that confirms it. Once confirmed, the record has no `token`.
    code: bytes = b""
    # In a pending record: the links that were used, each with the time until which it must be refused.
    used_links: dict[str, int] = {}

    @property
    def client(self) -> Client:
        return Client(self.client_id, self.client_secret, self.client_auth)

    def __repr__(self) -> str:
        return "Grant(...)"


def kind_of(backend: Backend) -> str | None:
    return backend.credential.WhichOneof("kind")


def lists_only_to_users(backend: Backend) -> bool:
    """Whether nothing but a user's own credential can list an MCP server's tools."""
    has_own = (
        backend.HasField("discovery_credential") or backend.credential.user_secret.variable in backend.env
    )
    return kind_of(backend) in PER_USER_KINDS and not has_own


def clean_secret(text: str, config: UserSecret) -> str:
    """A user's secret as it was pasted or saved, without the space around it."""
    secret = text.strip().removeprefix("\ufeff")
    if not secret or len(secret) > MAX_SECRET_CHARACTERS:
        raise UserError(f"A secret has 1 to {MAX_SECRET_CHARACTERS} characters.")
    basic = config.send_as == "basic" and not config.header
    if not secret.isprintable() or not (basic or secret.isascii()):
        raise UserError("The secret holds a line break or another character that a header cannot carry.")
    if basic and ":" not in secret:
        raise UserError("Give the secret as username:password.")
    return secret


def origins_of(backend: Backend, catalog: Catalog | None) -> list[str]:
    """A grant serves a backend only while they share an origin, so a name that is reused inherits nothing."""
    if backend.command:
        return [f"env:{backend.credential.user_secret.variable}"]
    urls: Iterable[str] = backend.urls or (catalog.urls if catalog else ())
    return sorted(set(map(origin_of, urls)))


def with_connect_tool(backend: Backend, catalog: Catalog) -> Catalog:
    """The catalog, with the gateway's own `connect` tool where users must connect. Call it before naming."""
    tools = [tool for tool in catalog.tools if not tool.connects]
    if kind_of(backend) in STORED_KINDS or catalog.per_user:
        name, taken = "connect", {tool.name for tool in tools}
        while name in taken:
            name += "_account"
        definition = {
            "description": f"Connect the user's own {backend.name} account (sign in, authorize), which "
            f"the other {backend.name} tools need. Without arguments it says whether one is connected, and "
            "gives a link for the user to open. If that page ends with a code, call this again with it.",
            "inputSchema": {
                "type": "object",
                "properties": {
                    "code": {"type": "string", "description": "The code that the user saw in their browser."},
                    "disconnect": {"type": "boolean", "description": "Forget the connected account."},
                },
            },
            "annotations": {"destructiveHint": False},
        }
        encoded = msgspec.json.encode(definition)
        tools.append(
            Tool(
                backend=backend.name,
                name=name,
                source=name,
                definition=encoded,
                destructive=False,
                connects=True,
            )
        )
    return msgspec.structs.replace(catalog, tools=tools)
