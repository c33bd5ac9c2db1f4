"""The console's side of a sign-in at the company's provider. Its pages may reach no other origin."""

from dataclasses import dataclass

from grpc import StatusCode

from controlplane.cluster.membership import Cluster
from controlplane.cluster.sign_in.service import SignInsService
from controlplane.console import bridge
from controlplane.state.repository import Repository
from controlplane.store import Unavailable
from toolway.errors import UserError
from toolway.identity.sign_ins import AUTHORIZE_PATH, CONSOLE_CLIENT
from toolway.v1.sign_in_pb2 import GrantTokensRequest, SignInProof


@dataclass
class SignIn:
    config: Repository
    cluster: Cluster
    sign_ins: SignInsService

    def authorize_url(self) -> str:
        """Empty while nobody can sign in."""
        has_login = any(issuer.HasField("login") for issuer in self.config.state.tables["issuers"].values())
        base_url = self.cluster.base_url()
        return base_url + AUTHORIZE_PATH if has_login and base_url else ""

    async def answer(self, path: str, body: bytes) -> bytes:
        """Spends a code or a refresh token at /sign-in, and ends a sign-in at /sign-out."""
        try:
            if path == "/sign-out":
                await (await self.sign_ins.grants()).sign_out(bridge.parsed(body, SignInProof()))
                return b"{}"
            asked = bridge.parsed(body, GrantTokensRequest())
            asked.client_id = CONSOLE_CLIENT
            return bridge.as_json(await (await self.sign_ins.grants()).grant(asked))
        except Unavailable as error:
            raise bridge.Failed(StatusCode.UNAVAILABLE, str(error)) from None
        except UserError as error:
            raise bridge.Failed(StatusCode.FAILED_PRECONDITION, str(error)) from None
