"""The admin API, as the commands reach it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from toolway.errors import UserError
from toolway.identity.sign_ins import TOKEN_PREFIX
from toolway.net import rpc
from toolway.net.ports import Address
from toolway.options import Tls
from toolway.secrets.cluster_tokens import VARIABLES, load_tokens
from toolway.v1 import admin_pb2
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.credentials_pb2_grpc import CredentialsStub
from toolway.v1.follow_pb2_grpc import FollowStub
from toolway.v1.resources_pb2 import Resources
from toolway.v1.sign_in_pb2_grpc import SignInsStub
from toolway.v1.worker_tokens_pb2_grpc import WorkerTokensStub
from toolway_cli import locate
from toolway_cli.client.sign_in import admin_file
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import CONTROL_ADDRESS, DATA_DIR, Target, split

# isort: split
import grpc

T = TypeVar("T")

# Bounds a call that only reads, against a control plane that accepts it and never answers.
READ_SECONDS = 30
# A write may compile many large documents.
WRITE_SECONDS = 900
PAGE_SIZE = 1000
EXITS = {
    grpc.StatusCode.UNAVAILABLE: Exit.UNREACHABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Exit.UNREACHABLE,
    grpc.StatusCode.UNAUTHENTICATED: Exit.DENIED,
    grpc.StatusCode.PERMISSION_DENIED: Exit.DENIED,
    grpc.StatusCode.NOT_FOUND: Exit.NOT_FOUND,
}


class AdminClient:
    """Raises `Failure` for every call that fails."""

    def __init__(self, channel: grpc.aio.Channel, address: str, token: str) -> None:
        self.stub: Any = AdminStub(channel)
        self._stubs = (
            self.stub,
            CredentialsStub(channel),
            FollowStub(channel),
            SignInsStub(channel),
            WorkerTokensStub(channel),
        )
        self.address = address
        self._is_signed_in = token.startswith(TOKEN_PREFIX)
        # The token is a key that the user gave on the command line.
        self.has_key = False
        self.metadata = rpc.bearer(token)

    async def call(self, method: str, request: Any) -> Any:
        seconds = READ_SECONDS if method.startswith(("Get", "List", "Explain", "Report")) else WRITE_SECONDS
        with self.failures():
            stub = next(stub for stub in self._stubs if hasattr(stub, method))
            return await getattr(stub, method)(request, metadata=self.metadata, timeout=seconds)

    async def pages(self, method: str, request: Any, field: str) -> list[Any]:
        found: list[Any] = []
        request.page_size = PAGE_SIZE
        while True:
            page = await self.call(method, request)
            found += getattr(page, field)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def list(self, kind: str) -> Sequence[Any]:
        """Every resource of a kind, which is a field of `Resources`."""
        return await self.pages(f"List{kind.title().replace('_', '')}", admin_pb2.ListRequest(), kind)

    async def status(self) -> Any:
        return await self.call("GetStatus", admin_pb2.GetStatusRequest())

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            message = error.details() or error.code().name
            if error.code() is grpc.StatusCode.UNAUTHENTICATED and self.has_key:
                message = f"The control plane at {self.address} does not accept this key. {message}"
            elif error.code() is grpc.StatusCode.UNAUTHENTICATED and self._is_signed_in:
                message = (
                    f"The control plane at {self.address} does not accept your sign-in. "
                    "Run `toolway login` again, or `toolway logout` to use the admin token."
                )
            elif error.code() is grpc.StatusCode.UNAUTHENTICATED:
                message = (
                    f"The control plane at {self.address} does not know this admin token, or it is the key "
                    "of an identity that has expired or is suspended. "
                    "Set TOOLWAY_ADMIN_TOKEN, or name its data folder with --data-dir."
                )
            elif message.startswith(("failed to connect", "errors resolving", "DNS resolution")):
                cause = message.rpartition(": ")[2]
                message = (
                    f"No control plane answers at {self.address} ({cause}). "
                    "Start `toolway up`, or give --control."
                )
            raise Failure(message, EXITS.get(error.code(), Exit.FAILED), error.code().name) from None


def type_name(kind: str) -> str:
    """`Policy` for `policies`: the ending of the methods that take one resource."""
    message = Resources.DESCRIPTOR.fields_by_name[kind].message_type
    assert message
    return message.name


@contextlib.asynccontextmanager
async def connect(addresses: Sequence[str], token: str, tls: Tls) -> AsyncIterator[AdminClient]:
    """The first of the control planes that answers. Only a read probes them, so no write is sent twice."""
    for address in addresses:
        async with rpc.channel(address, tls) as channel:
            admin = AdminClient(channel, address, token)
            if address != addresses[-1]:
                try:
                    await admin.call("ListIssuers", admin_pb2.ListRequest(page_size=1))
                except Failure as failure:
                    if failure.code is Exit.UNREACHABLE:
                        continue
            yield admin
            return


async def _login_token(gateway: str) -> str:
    file = admin_file()
    async with file.locked():
        if saved := await file.current():
            return saved.access_token
    raise Failure(f"Your sign-in to {gateway} has ended. Run `toolway login` again.", Exit.DENIED)


def run(target: Target, work: Callable[[AdminClient], Awaitable[T]], key: str = "") -> T:
    """Find the control plane and the token, and do the work.

    The order is `key`, a token in a variable, the sign-in of `toolway login`, and the data folder's token.
    """
    data_dir = locate.find_data_dir(target.data_dir)
    gateway = locate.running(data_dir)
    is_set = any(os.environ.get(VARIABLES[role]) for role in ("admin", "read_only"))
    login = None if is_set else admin_file().read()
    known = gateway or (None if target.data_dir else login)
    addresses = split([target.control or (known.control if known else CONTROL_ADDRESS)])
    if not addresses:
        raise UserError("--control needs an address.")
    # The demo's token is for the demo alone.
    tokens = load_tokens(target.data_dir or (DATA_DIR if target.control else data_dir), generate=False)
    token = key or tokens.admin or tokens.read_only
    if login and not key and set(addresses) <= set(split([login.control])):
        token = asyncio.run(_login_token(login.gateway))
    if not (token or target.control or gateway):
        advice = "Start `toolway up`, go to the folder where it runs, or give --control or --data-dir."
        raise Failure(f"No gateway is running on {data_dir.absolute()}. {advice}", Exit.UNREACHABLE)
    if not token:
        raise Failure(
            f"Found no admin token: TOOLWAY_ADMIN_TOKEN is not set, and {data_dir} holds none. "
            "Set it, run `toolway login`, or name the control plane's folder with --data-dir.",
            Exit.DENIED,
        )

    async def session() -> T:
        async with connect(
            [str(Address.parse(address)) for address in addresses], token, target.tls
        ) as admin:
            admin.has_key = bool(key)
            return await work(admin)

    return asyncio.run(session())
