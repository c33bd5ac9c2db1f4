"""A hosted MCP server on the official SDK, which keeps each user's notes: python notes.py PORT ISSUER"""

import sys
from collections import defaultdict

import jwt
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from starlette.requests import Request
from starlette.responses import Response

PORT, ISSUER = sys.argv[1:]
URL, KEYS = f"http://127.0.0.1:{PORT}/mcp", jwt.PyJWKClient(f"{ISSUER}/jwks")


class Verifier:
    async def verify_token(self, token):
        try:
            key = KEYS.get_signing_key_from_jwt(token)
            claims = jwt.decode(token, key, ["RS256"], audience=URL, issuer=ISSUER)
        except jwt.PyJWTError:
            return None
        return AccessToken(token=token, client_id=claims["sub"], scopes=claims["scope"].split(), resource=URL)


auth = AuthSettings(
    issuer_url=ISSUER, resource_server_url=URL, required_scopes=["read"], validate_token_resource=True
)
server, notes = MCPServer("Notes", token_verifier=Verifier(), auth=auth), defaultdict(list)


@server.tool()
async def list_notes() -> str:
    user = get_access_token().client_id
    return f"{user} has {notes[user]}"


@server.tool()
async def add_note(text: str) -> str:
    notes[get_access_token().client_id].append(text)
    return "added"


inner = server.streamable_http_app()


async def app(scope, receive, send):
    """The SDK checks scopes only for a whole server, so the one tool that needs `write` is guarded here."""
    if scope["type"] != "http":
        return await inner(scope, receive, send)
    request = Request(scope, receive)
    first = [{"type": "http.request", "body": await request.body()}]
    if b'"add_note"' in first[0]["body"]:
        token = await Verifier().verify_token(request.headers["authorization"].removeprefix("Bearer "))
        if token and "write" not in token.scopes:
            challenge = {"www-authenticate": 'Bearer error="insufficient_scope", scope="write"'}
            return await Response(None, 403, challenge)(scope, receive, send)

    async def again():
        return first.pop() if first else await receive()

    return await inner(scope, again, send)


uvicorn.run(app, host="127.0.0.1", port=int(PORT), log_level="warning")
