"""A loopback HTTP server whose handler writes the reply's bytes itself, faults and all."""

import asyncio
import contextlib
from dataclasses import dataclass


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def reply(self, status=200, body=b"", **headers):
        self._head(status, headers | {"content_length": len(body)})
        self.writer.write(body)

    def open_stream(self, **headers):
        self._head(200, headers | {"content_type": "text/event-stream", "transfer_encoding": "chunked"})

    def chunk(self, data):
        """Empty data ends the body."""
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def hung_up(self):
        with contextlib.suppress(ConnectionError):
            await self.reader.read()

    def _head(self, status, headers):
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        self.writer.write(f"HTTP/1.1 {status} -\r\n{lines}\r\n".encode())


class RawServer:
    def __init__(self, handle, tls=None, port=0):
        self.handle, self._tls, self.port = handle, tls, port
        self.requests = []
        self.connections = 0
        self.open = {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task, writer in list(self.open.items()):
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self.open)

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open[asyncio.current_task()] = writer
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, RuntimeError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = Request(*first.split()[:2], headers, body, reader, writer)
                self.requests.append(request)
                await self.handle(request)
        writer.close()
        del self.open[asyncio.current_task()]


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value
