"""The names that all parts of a sign-in agree on. `gateway_tokens` has the tokens themselves."""

# Starts each access token that the gateway gives, which tells it from a key or an issuer's JWT.
TOKEN_PREFIX = "twa."

# An MCP client's token has the gateway's URL as its audience. These audiences are for everything else.
ADMIN_AUDIENCE = "urn:toolway:admin"
BROWSER_AUDIENCE = "urn:toolway:browser"

# Only these two clients get tokens for ADMIN_AUDIENCE. No client can register under their ids.
CLI_CLIENT = "toolway-cli"
CONSOLE_CLIENT = "toolway-console"
# The path of their redirect URIs.
SIGNED_IN_PATH = "/signed-in"
# Where a sign-in starts, under the workers' public URL.
AUTHORIZE_PATH = "/oauth/authorize"

# How long the gateway's own pages know a user before they ask the issuer again.
BROWSER_SECONDS = 15 * 60
