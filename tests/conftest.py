import pytest
from hypothesis import settings

from tests.support.loop import Loop

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": Loop}
