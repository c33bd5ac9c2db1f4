"""FastMCP as a gateway, set up for speed: no auth, no logs, stateless JSON replies, one open backend client.

python fastmcp_gateway.py PORT rest BASE_URL DOCUMENT
python fastmcp_gateway.py PORT mcp URL
"""

import json
import sys
from pathlib import Path

import httpx2
import uvicorn
import uvloop
from fastmcp import FastMCP
from fastmcp.server.providers.proxy import FastMCPProxy, ProxyClient


async def listen(server, port):
    app = server.http_app("/mcp", stateless_http=True, json_response=True)
    await uvicorn.Server(
        uvicorn.Config(app, port=int(port), log_level="error", timeout_keep_alive=600)
    ).serve()


async def main(port, kind, url, document=None):
    if kind == "rest":
        spec = json.loads(Path(document).read_text())
        await listen(FastMCP.from_openapi(spec, client=httpx2.AsyncClient(base_url=url)), port)
    else:
        async with ProxyClient(url).new() as backend:
            await listen(FastMCPProxy(client_factory=lambda: backend, name="proxy"), port)


uvloop.run(main(*sys.argv[1:]))
