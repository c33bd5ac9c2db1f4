"""The network between a member and its control plane."""

import asyncio
import contextlib

from toolway.net.ports import Address


class Relay:
    """A TCP relay to a control plane that can be slow, and can fall silent without closing anything."""

    def __init__(self, plane, bytes_per_second=1e9):
        self.plane, self._rate = plane, bytes_per_second
        self._tasks, self._dead = [], set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()

    def swallow_open_connections(self):
        self._dead = set(self._tasks)

    async def _relay(self, near_reader, near_writer):
        self._tasks.append(task := asyncio.current_task())

        async def pump(reader, writer):
            with contextlib.closing(writer):
                while data := await reader.read(16384):
                    await asyncio.sleep(3600 if task in self._dead else len(data) / self._rate)
                    writer.write(data)

        far_reader, far_writer = await asyncio.open_connection(*Address.parse(self.plane.address))
        with contextlib.suppress(asyncio.CancelledError, OSError):
            await asyncio.gather(pump(near_reader, far_writer), pump(far_reader, near_writer))
