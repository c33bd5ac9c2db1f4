"""The store on etcd. This is the only module that knows etcd's API.

One member is in use at a time. A call that fails or stalls moves everything to the next member, watches
included. A frozen member breaks no connection, and etcd forbids pings frequent enough to notice it soon,
so with several members a small read probes the one in use.
"""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import Message

from controlplane.store import Compacted, Conflict, Entry, Full, Refused, Unavailable, check_limits
from toolway.cluster.timings import TIMINGS, Timings
from toolway.errors import UserError
from toolway.net import rpc
from toolway.options import Tls
from toolway.v1 import etcd_pb2 as etcd

M = TypeVar("M", bound=Message)

# How long the first attempts may stall: on a frozen member, and on one that passed the call to a frozen
# leader. The next attempt gets the rest of the time, in case the cause is a slow disk.
ATTEMPT_SECONDS = (1.25, 1.25)
PROBE_SECONDS = 0.5
RETRY_SECONDS = 0.05
# Entries in one reply. No scan covers values that are both large and many.
PAGE_SIZE = 2000
MAX_PREFIX_BYTES = 200
COMPARE_MOD_REVISION = 2
# Of the methods that give one reply, the only one that is a stream.
_KEEP_ALIVE = "Lease/LeaseKeepAlive"

# etcd is near, so a connection on which a ping goes unanswered for this long is dead.
_PINGS = (("grpc.keepalive_timeout_ms", 5000), ("grpc.http2.ping_timeout_ms", 5000))
_Code = grpc.StatusCode
# Asking again, or asking another member, would get the same answer.
_FINAL = (_Code.INVALID_ARGUMENT, _Code.PERMISSION_DENIED, _Code.FAILED_PRECONDITION, _Code.NOT_FOUND)
# etcd tells its errors apart only by their text, which its own clients match too.
_NO_SPACE = "database space exceeded"
_AUTH_IS_OFF = "authentication is not enabled"
_FULL = (
    "etcd is over its quota, so no change of the config is stored, not even the removal of a key. "
    "Take the revision from `etcdctl endpoint status -w json`, and run `etcdctl compact REVISION`, "
    "`etcdctl defrag --cluster` and `etcdctl alarm disarm`. If it is still full, raise --quota-backend-bytes."
)


class EtcdStore:
    kind = "etcd"
    shared = True
    full = ""

    def __init__(
        self,
        urls: Sequence[str],
        prefix: str = "/toolway/",
        tls: Tls = Tls(),  # noqa: B008
        user: str | None = None,
        password: str | None = None,
        timings: Timings = TIMINGS,
    ) -> None:
        self.timings = timings
        # Without the slash, a store at /a would hold the keys of one at /ab.
        self._prefix = (prefix.rstrip("/") + "/").encode()
        if len(self._prefix) > MAX_PREFIX_BYTES:
            raise UserError(f"The etcd prefix may have at most {MAX_PREFIX_BYTES} bytes.")
        self._urls = urls
        self._channels = [_channel(url, tls) for url in urls]
        self._current = 0
        self._login = etcd.EtcdLogin(name=user, password=password or "") if user else None
        # None until the next login. Empty while etcd has authentication off.
        self._token: str | None = None
        self._lease = 0
        self._watches: set[grpc.aio.Call] = set()
        self._prober = asyncio.create_task(self._probe()) if len(urls) > 1 else None

    async def get(self, key: str) -> Entry | None:
        reply = await self._call("KV/Range", etcd.EtcdRange(key=self._key(key)), etcd.EtcdRangeReply)
        return self._entry(reply.entries[0]) if reply.entries else None

    async def scan(self, prefix: str, *, keys_only: bool = False) -> tuple[int, list[Entry]]:
        start = self._key(prefix)
        request = etcd.EtcdRange(key=start, range_end=start + b"\xff", limit=PAGE_SIZE, keys_only=keys_only)
        entries: list[Entry] = []
        while True:
            reply = await self._call("KV/Range", request, etcd.EtcdRangeReply)
            request.revision = request.revision or reply.header.revision
            entries += map(self._entry, reply.entries)
            if not reply.more:
                return request.revision, entries
            request.key = reply.entries[-1].key + b"\0"

    async def commit(
        self, expect: Mapping[str, int], put: Mapping[str, bytes], delete: Collection[str] = ()
    ) -> int:
        check_limits(expect, put, delete)
        request = etcd.EtcdTransaction()
        for key, revision in expect.items():
            request.compare.add(target=COMPARE_MOD_REVISION, key=self._key(key), mod_revision=revision)
        for key, value in put.items():
            request.success.add(put=etcd.EtcdPut(key=self._key(key), value=value))
        for key in delete:
            request.success.add(delete=etcd.EtcdRange(key=self._key(key)))
        try:
            reply = await self._call("KV/Txn", request, etcd.EtcdTransactionReply)
        except Full:
            if put or not delete:
                raise
            # A full etcd 3.4 refuses every transaction but takes a plain delete, which revokes a credential.
            # Nobody can write meanwhile, so the keys may be compared first.
            for key, revision in expect.items():
                if (await self.get(key) or Entry(key, b"", 0)).revision != revision:
                    raise Conflict(key) from None
            for operation in request.success:
                reply = await self._call("KV/DeleteRange", operation.delete, etcd.EtcdRangeReply)  # type: ignore[arg-type]
            return reply.header.revision
        if not reply.succeeded:
            raise Conflict(", ".join(expect))
        if put:
            self.full = ""
        return reply.header.revision

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[list[Entry], None]:
        start = self._key(prefix)
        create = etcd.EtcdWatch.Create(key=start, range_end=start + b"\xff", start_revision=after + 1)
        call = self._stream(self._current, "Watch/Watch", etcd.EtcdWatch(create=create), etcd.EtcdWatchReply)
        self._watches.add(call)
        try:
            async for reply in call:
                if reply.compact_revision:
                    raise Compacted(f"history starts at revision {reply.compact_revision}")
                if reply.canceled:
                    raise Unavailable(f"etcd ended a watch: {reply.cancel_reason}")
                if reply.events:
                    yield [self._entry(event.entry, event.deleted) for event in reply.events]
        except grpc.aio.AioRpcError as error:
            raise Unavailable("a watch on etcd broke") from error
        except asyncio.CancelledError:
            # gRPC reports a call that `_leave` cancelled as if the task had been.
            task = asyncio.current_task()
            if call in self._watches or (task and task.cancelling()):
                raise
        finally:
            self._watches.discard(call)
            call.cancel()
        raise Unavailable("a watch on etcd ended")

    async def hold(self, key: str, value: bytes) -> None:
        put = etcd.EtcdPut(key=self._key(key), value=value, lease=self._lease or await self._grant())
        await self._call("KV/Put", put, etcd.EtcdTransactionReply)

    async def beat(self) -> bool:
        lease = await self._call(_KEEP_ALIVE, etcd.EtcdKeepAlive(id=self._lease), etcd.EtcdLease)
        if lease.seconds <= 0:
            await self._grant()
        return lease.seconds > 0

    async def _grant(self) -> int:
        self._lease = (
            await self._call("Lease/LeaseGrant", etcd.EtcdGrant(seconds=self.timings.lease), etcd.EtcdLease)
        ).id
        return self._lease

    def delete_command(self, key: str) -> str:
        return shlex.join(["etcdctl", "del", self._key(key).decode()])

    async def aclose(self) -> None:
        if self._prober:
            self._prober.cancel()
            await asyncio.wait([self._prober])
        for channel in self._channels:
            await channel.close()

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()

    def _entry(self, entry: etcd.EtcdEntry, deleted: bool = False) -> Entry:
        return Entry(entry.key[len(self._prefix) :].decode(), entry.value, entry.mod_revision, deleted)

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        # A member that has lost its quorum then refuses calls and ends watches, instead of staying silent.
        leader = ("hasleader", "true")
        return (leader, ("token", self._token)) if self._token else (leader,)

    async def _call(self, method: str, request: Message, reply: type[M]) -> M:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.timings.store_deadline
        allowances = iter(ATTEMPT_SECONDS if len(self._channels) > 1 else ())
        patience = next(allowances, self.timings.store_deadline)
        while True:
            member = self._current
            timeout = min(patience, max(deadline - clock(), RETRY_SECONDS))
            # Authentication may have been turned on since the last login.
            may_need_login = self._token == ""
            try:
                if self._login and self._token is None:
                    self._token = await self._log_in(member, self._login, timeout)
                return await self._send(member, method, request, reply, timeout)
            except grpc.aio.AioRpcError as error:
                reason = f"etcd at {self._urls[member]}: {error.details()}"
                if error.code() == _Code.OUT_OF_RANGE:
                    raise Compacted(reason) from None
                if _NO_SPACE in reason:
                    self.full = _FULL
                    raise Full(_FULL) from None
                is_stale = self._token and (error.code() == _Code.UNAUTHENTICATED or "auth store" in reason)
                if is_stale or (may_need_login and error.code() in _FINAL):
                    self._token = None
                elif error.code() in _FINAL:
                    raise Refused(reason) from None
                else:
                    self._leave(member)
                if error.code() == _Code.DEADLINE_EXCEEDED:
                    patience = next(allowances, self.timings.store_deadline)
                if clock() + RETRY_SECONDS >= deadline:
                    raise Unavailable(reason) from None
            await asyncio.sleep(RETRY_SECONDS)

    async def _log_in(self, member: int, login: etcd.EtcdLogin, timeout: float) -> str:
        try:
            return (await self._send(member, "Auth/Authenticate", login, etcd.EtcdLoginReply, timeout)).token
        except grpc.aio.AioRpcError as error:
            if _AUTH_IS_OFF in (error.details() or ""):
                return ""
            raise

    def _stream(
        self, member: int, method: str, request: Message, reply: type[M], timeout: float | None = None
    ) -> Any:
        """A call with one request, whose sending side stays open: etcd's grpc-proxy ends it otherwise."""
        ended = asyncio.Event()

        async def requests() -> AsyncIterator[Message]:
            yield request
            await ended.wait()

        start: Any = self._channels[member].stream_stream(
            f"/etcdserverpb.{method}", type(request).SerializeToString, reply.FromString
        )
        call = start(requests(), timeout=timeout, metadata=self._metadata())
        # grpc leaves the task that reads the requests waiting when a call fails.
        call.add_done_callback(lambda _: ended.set())
        return call

    async def _send(self, member: int, method: str, request: Message, reply: type[M], timeout: float) -> M:
        answer: M
        if method == _KEEP_ALIVE:
            stream = self._stream(member, method, request, reply, timeout)
            try:
                async for answer in stream:
                    return answer
            finally:
                stream.cancel()
            raise Unavailable("etcd ended a renewal of the lease without an answer")
        call: Any = self._channels[member].unary_unary(
            f"/etcdserverpb.{method}", type(request).SerializeToString, reply.FromString
        )
        answer = await call(request, timeout=timeout, metadata=self._metadata())
        return answer

    def _leave(self, member: int) -> None:
        if member == self._current:
            self._current = (member + 1) % len(self._channels)
            while self._watches:
                self._watches.pop().cancel()

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            with contextlib.suppress(Unavailable):
                await self.get("probe")


def _channel(url: str, tls: Tls) -> grpc.aio.Channel:
    has_tls = bool(tls.ca or tls.cert)
    try:
        parts = urlsplit(url if "://" in url else f"{'https' if has_tls else 'http'}://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc
        address = parts.netloc if parts.port else f"{parts.netloc}:2379"
    except ValueError:
        valid = False
    if not valid:
        raise UserError("An etcd URL looks like http://HOST:2379 or https://HOST:2379, without a password.")
    if parts.scheme == "https":
        return rpc.secure_channel(address, tls, _PINGS)
    if has_tls:
        raise UserError(f"TLS files are given for etcd, so {url} must start with https://.")
    return rpc.channel(address, Tls(plaintext=True), _PINGS)
