"""Reads `--milvus`. The password is taken out here, so that no message of pymilvus can quote it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from yarl import URL

from toolway.errors import UserError
from toolway.net.proxies import proxy_for


@dataclass(frozen=True, slots=True)
class MilvusAddress:
    # A server's URL with its database as the path, or the file of Milvus Lite.
    uri: str
    # `USER:PASSWORD`, or an API key.
    token: str = field(default="", repr=False)
    ca: Path | None = None

    @classmethod
    def parse(cls, text: str, ca: Path | None = None) -> Self:
        if ca and not text.startswith("https://"):
            raise UserError("--milvus-ca needs a --milvus URL that starts with https://.")
        if text.endswith(".db") and "://" not in text:
            if not Path(text).parent.is_dir():
                raise UserError(f"--milvus {text}: there is no folder {Path(text).parent}.")
            return cls(text)
        scheme, _, rest = text.partition("://")
        # A host or database has no @, so all before the last one is the credential, escaped or not.
        credential, _, place = rest.rpartition("@")
        try:
            is_usable = scheme in ("http", "https") and bool(URL(f"{scheme}://{place}").host)
        except ValueError:
            is_usable = False
        if not is_usable:
            raise UserError(
                "--milvus takes a URL such as http://localhost:19530, or a path that ends in .db."
            )
        return cls(f"{scheme}://{place}", unquote(credential).removesuffix(":"), ca)

    def arguments(self) -> dict[str, Any]:
        """What `MilvusClient` takes to connect. gRPC would read the proxy variables by rules of its own."""
        proxy = proxy_for(URL(self.uri)) if "://" in self.uri else None
        options = {"grpc.http_proxy": str(proxy)} if proxy else {"grpc.enable_http_proxy": 0}
        trust = {"server_pem_path": str(self.ca)} if self.ca else {}
        return {"uri": self.uri, "token": self.token, "grpc_options": options, **trust}
