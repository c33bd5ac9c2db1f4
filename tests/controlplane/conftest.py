import secrets

import pytest

from tests.support.control import control_plane
from tests.support.servers.etcd import Etcd


@pytest.fixture(scope="session")
def etcd():
    with Etcd() as running:
        yield running


@pytest.fixture
def on_etcd(etcd):
    """The options of a control plane on a store that no other test uses."""
    return {"etcd": etcd.urls, "etcd_prefix": f"/{secrets.token_hex(4)}/"}


@pytest.fixture(params=["sqlite", "etcd"])
def on_either(request):
    return request.getfixturevalue("on_etcd") if request.param == "etcd" else {}


@pytest.fixture
async def plane(tmp_path):
    async with control_plane(tmp_path) as running:
        yield running
