"""The TypeScript SDK's own example server, whose habits differ from the Python SDK's."""

import asyncio

import pytest

from dataplane.errors import BackendError
from dataplane.protocol.exchange import ClientProfile
from tests.support.backend_side import Mounted, Recorder
from tests.support.gateway import Process, free_port, is_listening
from tests.support.mcp_tools import installed, loopback_only

pytestmark = pytest.mark.anyio

CLIENT = ClientProfile("2026-07-28", {"sampling": {}})


class Model(Recorder):
    async def ask(self, method, params):
        return {"role": "assistant", "model": "none", "content": {"type": "text", "text": "sampled"}}


def command(transport):
    script = installed("npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js")
    return [installed("node/bin/node"), script, transport]


async def use(mount):
    assert "trigger-sampling-request" in [tool["name"] for tool in await mount.tools()]
    session, caller = await mount.session(CLIENT), Model(CLIENT, progress=True)
    assert "sampled" in await session.call("trigger-sampling-request", caller, prompt="hello")
    await session.call("trigger-long-running-operation", caller, duration=0.1, steps=2)
    assert [params["progress"] for _, params in caller.told if "progress" in params][:1] == [1]
    return session


async def test_it_works_on_stdio():
    async with Mounted(command=command("stdio")) as mount:
        await use(mount)


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
async def test_it_works_over_http_and_again_after_a_restart(transport, path, tmp_path):
    port = free_port()
    env = loopback_only(tmp_path) | {"PORT": str(port)}
    async with Mounted(urls=[f"http://127.0.0.1:{port}/{path}"]) as mount:
        with Process(command(transport), tmp_path, env) as server:
            server.expect(lambda: is_listening(port))
            session = await use(mount)
        with Process(command(transport), tmp_path, env) as server:
            await asyncio.to_thread(server.expect, lambda: is_listening(port))
            with pytest.raises(BackendError, match="is lost"):
                await session.call("echo", message="hi")
            assert await session.call("echo", message="hi") == "Echo: hi"
