"""Bounds what a gRPC caller can cost before a token has admitted it.

gRPC has one limit on the size of messages for a whole server, and it reads a unary request before the method
runs, for as long as the caller takes to send it. So each such request is read here instead, under a deadline.
Health and reflection check no token themselves. On a server that takes large messages they never read a
stranger's request: health answers for the server as a whole, and reflection asks for a token.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

Context = grpc.aio.ServicerContext[Any, Any]

_SERVING = health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)
_HEALTH, _REFLECTION = f"/{health.SERVICE_NAME}/", f"/{reflection.SERVICE_NAME}/"


class Strangers(grpc.aio.ServerInterceptor):
    """`knows` tells whether a call has a token. Without it, the server's messages must be small."""

    def __init__(
        self, services: Sequence[str], seconds: float, knows: Callable[[Context], bool] | None
    ) -> None:
        self._services, self._seconds, self._knows = services, seconds, knows
        self._health = health.aio.HealthServicer()

    def add_health_and_reflection(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        is_open = method.startswith((_HEALTH, _REFLECTION))
        # A method that reads its own requests checks the token first.
        if handler is None or (handler.request_streaming and not is_open):
            return handler
        if method.startswith(_HEALTH):
            for service in self._services:
                await self._health.set(service, _SERVING.status)

        async def handle(requests: AsyncIterator[Any], context: Context) -> Any:
            is_known = self._knows is not None and self._knows(context)
            if is_open and self._knows and not is_known:
                return await self._answer_unread(method, handler, context)
            try:
                async with asyncio.timeout(None if is_known else self._seconds) as deadline:
                    request = requests if handler.request_streaming else await context.read()
                    if request is grpc.aio.EOF:
                        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call carries no request.")
                    if not is_open:
                        deadline.reschedule(None)
                    return await _run(handler, request, context)
            except TimeoutError:
                await context.abort(
                    grpc.StatusCode.DEADLINE_EXCEEDED, f"The call took over {self._seconds} s."
                )

        streams = handler.response_streaming
        make = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        return make(handle, handler.request_deserializer, handler.response_serializer)

    async def _answer_unread(self, method: str, handler: Any, context: Context) -> Any:
        if method.startswith(_REFLECTION):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "Reflection needs `authorization: Bearer <token>`."
            )
        if not handler.response_streaming:
            return _SERVING
        await context.write(_SERVING)
        await asyncio.sleep(self._seconds)
        return None


async def _run(handler: Any, request: Any, context: Context) -> Any:
    running = (handler.unary_unary or handler.unary_stream or handler.stream_stream)(request, context)
    if not inspect.isasyncgen(running):
        return await running
    async for reply in running:
        await context.write(reply)
    return None
