"""Signs the user in to a gateway through their browser, and keeps the tokens for later commands.

Each sign-in is one file in the user's state folder. A refresh token works once, so a process holds that
file's lock while it renews the tokens, and first looks whether another process has done so.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import msgspec

from toolway.errors import UserError
from toolway.identity.sign_ins import CLI_CLIENT, SIGNED_IN_PATH
from toolway.oauth.client import AuthorizationServer, Client, Declined, Tokens, renew_after
from toolway.oauth.http import OAuthHttp, Unreachable, loopback_aliases
from toolway.secrets.secret_files import state_home
from toolway.v1.credential_pb2 import OAuthClient
from toolway_cli.exits import Exit, Failure
from toolway_cli.locate import write_private
from toolway_cli.output import note

# How long the user has in their browser.
BROWSER_SECONDS = 600
LOCK_POLL_SECONDS = 0.1


class Saved(msgspec.Struct):
    """The file's content."""

    gateway: str
    client_id: str
    access_token: str
    refresh_token: str
    # Seconds since the epoch.
    renew: float
    # The authority to trust for the gateway, as PEM text.
    ca: str = ""
    # For `toolway login`: the only control planes to which the token is sent.
    control: str = ""


def read_ca(path: Path | None) -> str:
    try:
        return path.read_text() if path else ""
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def gateway_of(url: str) -> str:
    """The gateway's public URL, from that of any of its endpoints."""
    place = url.partition("?")[0].rstrip("/")
    scheme, _, rest = place.partition("://")
    host, slash, path = rest.partition("/")
    root, found, _ = f"{slash}{path}/".rpartition("/mcp/")
    return f"{scheme}://{host}{root}" if found else place


async def offered_at(gateway: str, ca: str) -> str | None:
    """The gateway's own spelling of its URL, if it signs users in. Raises Unreachable."""
    _, about = await OAuthHttp(ca).request("GET", f"{gateway}/.well-known/oauth-protected-resource")
    servers = about.get("authorization_servers") or ()
    return next((alias for alias in loopback_aliases(gateway) if alias in servers), None)


class SignInFile:
    """One saved sign-in. Its methods raise Failure."""

    def __init__(self, name: str) -> None:
        self._path = state_home() / "sign-ins" / f"{name}.json"

    def read(self) -> Saved | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Saved)
        except (OSError, msgspec.DecodeError):
            return None

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._path.with_suffix(".lock").open("a")
        except OSError as error:
            text = f"Cannot keep a sign-in in {self._path.parent}: {error.strerror}. Set XDG_STATE_HOME."
            raise Failure(text, Exit.FAILED) from None
        with lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(LOCK_POLL_SECONDS)
            yield

    async def current(self, rejected: str | None = None) -> Saved | None:
        """The sign-in, renewed if that is due or its token is `rejected`. Call this under the lock."""
        saved = self.read()
        if saved is None or (time.time() < saved.renew and saved.access_token != rejected):
            return saved
        with _reaching(saved.gateway), contextlib.suppress(Declined):
            if saved.refresh_token:
                return self._keep(
                    saved, await _server(saved).refresh(saved.refresh_token, Client(saved.client_id))
                )
        self._path.unlink(missing_ok=True)
        return None

    async def sign_in(self, gateway: str, ca: str, client_id: str = "", control: str = "") -> Saved:
        """Without a `client_id`, a client is registered. Call this under the lock."""
        saved = Saved(gateway, client_id, "", "", 0, ca, control)
        server, state, verifier = _server(saved), secrets.token_urlsafe(16), secrets.token_urlsafe(32)
        try:
            with _reaching(gateway):
                async with _redirect_uri(state) as (redirect, answer):
                    client = await server.client(redirect)
                    _show(await server.authorization_url(client[0], redirect, state, verifier))
                    await asyncio.wait_for(answer, BROWSER_SECONDS)
                tokens = await server.redeem(answer.result(), client, redirect, verifier)
        except TimeoutError:
            raise Failure(f"Nobody signed in within {BROWSER_SECONDS // 60} minutes.", Exit.DENIED) from None
        except Declined as error:
            raise Failure(f"You are not signed in: {gateway} answered {error}.", Exit.DENIED) from None
        await self.sign_out()
        return self._keep(msgspec.structs.replace(saved, client_id=client[0]), tokens)

    async def sign_out(self) -> Saved | None:
        """Ends the sign-in at the gateway, if that answers, and forgets it. Call this under the lock."""
        if saved := self.read():
            await _server(saved).revoke(saved.refresh_token or saved.access_token, Client(saved.client_id))
            self._path.unlink(missing_ok=True)
        return saved

    def _keep(self, saved: Saved, tokens: Tokens) -> Saved:
        saved.access_token, saved.refresh_token = tokens.access, tokens.refresh
        saved.renew = time.time() + renew_after(tokens.seconds)
        write_private(self._path, msgspec.json.encode(saved))
        return saved


def admin_file() -> SignInFile:
    """The sign-in of `toolway login`."""
    return SignInFile(CLI_CLIENT)


def all_files() -> list[SignInFile]:
    return [SignInFile(path.stem) for path in sorted((state_home() / "sign-ins").glob("*.json"))]


class EndpointSignIn:
    """The tokens for one gateway's MCP endpoints. Only with `may_ask` does it open a browser."""

    def __init__(self, url: str, ca: Path | None, *, may_ask: bool) -> None:
        self._gateway, self._ca, self._may_ask = gateway_of(url), ca, may_ask
        self._file = SignInFile(hashlib.sha256(self._gateway.encode(errors="replace")).hexdigest()[:16])
        self._saved = self._file.read()
        # Whether the gateway is known to sign users in.
        self.is_offered = self._saved is not None

    async def token(self) -> str | None:
        if self._saved and time.time() >= self._saved.renew:
            async with self._file.locked():
                self._saved = await self._file.current()
        return self._saved.access_token if self._saved else None

    async def replace(self, rejected: str | None) -> str | None:
        """A token in place of one that got 401. None if the gateway signs nobody in."""
        try:
            gateway = await offered_at(self._gateway, read_ca(self._ca))
        except Unreachable:
            return None
        if not gateway:
            return None
        self.is_offered = True
        async with self._file.locked():
            self._saved = await self._file.current(rejected)
            if not (self._saved or self._may_ask):
                advice = "Run this command once in a terminal to sign in, or give --key or TOOLWAY_KEY."
                raise Failure(f"The gateway needs a key or a sign-in. {advice}", Exit.DENIED)
            self._saved = self._saved or await self._file.sign_in(gateway, read_ca(self._ca))
        return self._saved.access_token


def _server(saved: Saved) -> AuthorizationServer:
    config = OAuthClient(issuer=saved.gateway, client_id=saved.client_id)
    config.ca.value = saved.ca
    return AuthorizationServer(config, saved.gateway)


@contextlib.contextmanager
def _reaching(gateway: str) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Failure(f"Cannot sign in at {gateway}: {error}.", Exit.UNREACHABLE) from None


def _show(url: str) -> None:
    note(f"To sign in, open this page in a browser on this machine:\n{url}")
    # Another process opens it, because a browser's own output would corrupt that of `toolway connect`.
    quiet = subprocess.DEVNULL
    subprocess.Popen([sys.executable, "-Im", "webbrowser", url], stdin=quiet, stdout=quiet, stderr=quiet)


@contextlib.asynccontextmanager
async def _redirect_uri(state: str) -> AsyncIterator[tuple[str, asyncio.Future[dict[str, str]]]]:
    """A URI on loopback, and the query with which the browser comes to it."""
    from aiohttp import web

    from dataplane.http.pages import page

    answer: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

    async def receive(request: web.BaseRequest) -> web.Response:
        query = dict(parse_qsl(urlsplit(request.raw_path).query))
        if query.get("state") != state or answer.done():
            return web.Response(status=404)
        answer.set_result(query)
        shown = page(
            200, "Signed in" if "code" in query else "Not signed in", "<p>You can close this page.</p>"
        )
        return web.Response(body=shown.body, headers={k.decode(): v.decode() for k, v in shown.headers})

    runner = web.ServerRunner(web.Server(receive, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}{SIGNED_IN_PATH}", answer
    finally:
        await runner.cleanup()
