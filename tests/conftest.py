import pytest
from hypothesis import settings

from tests.support.loop import Loop

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": Loop}


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keeps the secrets that tests make out of the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
