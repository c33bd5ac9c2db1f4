import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.loop import Loop

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-processes", action="store_true", help="Fail each test that starts a process.")


def pytest_collection_finish(session):
    def refuse_processes(event, arguments):
        if event in ("subprocess.Popen", "os.posix_spawn", "os.fork"):
            raise AssertionError("A test of the fast tier started a process. Take it out of tests/fast.txt.")

    if session.config.getoption("no_processes"):
        sys.addaudithook(refuse_processes)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": Loop}


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keeps the secrets that tests make out of the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
