"""Asks an outside service about a payload. docs/access/guards.md describes the exchange."""

import asyncio
import logging
from typing import Any, Literal

import httpx
import msgspec

from dataplane.background import spawn
from dataplane.protocol.jsonrpc import encode
from toolway.net.clients import async_client
from toolway.v1.oversight_pb2 import Guard

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 5
# Bounds the worker's memory: an answer may be twice as long as the question, and this much more.
SPARE_ANSWER_BYTES = 1 << 20


class Verdict(msgspec.Struct):
    action: Literal["allow", "refuse", "replace"]
    reason: str | None = None
    value: msgspec.Raw = msgspec.Raw()


class CheckerFailed(Exception):
    """The message reaches the caller, so it holds no address."""


_verdict = msgspec.json.Decoder(Verdict).decode


class Checker:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._seconds = guard.timeout.ToNanoseconds() / 1e9 or DEFAULT_TIMEOUT_SECONDS
        self._client: httpx.AsyncClient | None = None
        self._asking, self._retired = 0, False

    async def ask(self, question: dict[str, Any]) -> Verdict:
        if self._guard.HasField("token") and not self._guard.token.value:
            raise CheckerFailed("this worker is not given its token")
        self._asking += 1
        try:
            async with asyncio.timeout(self._seconds):
                verdict = _verdict((await self._post(encode(question))).decode())
            if verdict.action == "replace" and bytes(verdict.value)[:1] != b"{":
                raise ValueError("`replace` needs an object as its `value`")
            return verdict
        except TimeoutError:
            raise self._failure(f"it did not answer in {self._seconds:g} s") from None
        except httpx.HTTPError as fault:
            raise self._failure("it cannot be reached", repr(fault)) from None
        except (ValueError, RecursionError) as fault:
            raise self._failure("its answer is not valid", str(fault)) from None
        finally:
            self._asking -= 1
            if self._retired:
                self.retire()

    def retire(self) -> None:
        """Calls that began under an older config may still ask, so the last of them closes the client."""
        self._retired = True
        if self._client and not self._asking:
            spawn(self._client.aclose())
            self._client = None

    async def _post(self, body: bytes) -> bytes:
        self._client = self._client or async_client(timeout=None)
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if token := self._guard.token.value:
            headers["authorization"] = f"Bearer {token}"
        async with self._client.stream("POST", self._guard.url, content=body, headers=headers) as reply:
            if reply.status_code != httpx.codes.OK:
                raise self._failure(f"it answered with HTTP {reply.status_code}")
            answer = bytearray()
            async for chunk in reply.aiter_raw():
                answer += chunk
                if len(answer) > 2 * len(body) + SPARE_ANSWER_BYTES:
                    raise self._failure("its answer is too large")
            return bytes(answer)

    def _failure(self, why: str, detail: str = "") -> CheckerFailed:
        log.warning("The checker of guards/%s failed: %s. %s", self._guard.name, why, detail)
        return CheckerFailed(why)
