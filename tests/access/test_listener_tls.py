import ssl

import httpx
import pytest

from tests.access.kit import Backends, Client
from tests.support.certificates import authority
from tests.support.gateway import OPEN_TO_ALL, Gateway


def test_the_mcp_listener_serves_only_clients_with_a_certificate_from_its_ca(tmp_path):
    ours, theirs = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    flags = ["--listen-cert", ours.cert, "--listen-key", ours.key, "--listen-ca", ours.ca]

    def call(identity, scheme="https"):
        context = ssl.create_default_context(cafile=ours.ca)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        client = Client(gateway.url.replace("http", scheme), verify=context)
        return client.text("bank__refund")

    with Backends() as backends:
        config = {"backends": [backends.config("bank")], "policies": OPEN_TO_ALL}
        with Gateway(config, flags=flags) as gateway:
            assert call(ours) == "done for anyone"
            for stranger in ((None,), (theirs,), (ours, "http")):
                with pytest.raises(httpx.TransportError):
                    call(*stranger)
