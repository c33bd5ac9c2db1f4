import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.dataplane.credentials.world import opened


@pytest.fixture
async def world(tmp_path):
    async with opened(tmp_path) as made:
        yield made


@pytest.fixture(scope="session")
def rsa_key():
    """A key, and its PEM."""
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key, key.private_bytes(*form).decode()
