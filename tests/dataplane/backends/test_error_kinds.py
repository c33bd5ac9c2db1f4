"""Each way in which a backend fails has a kind, and `toolway status` gives the advice of that kind."""

import pytest

from dataplane.errors import BackendError
from tests.support.backend_side import Mounted
from tests.support.gateway import Gateway, free_port
from tests.support.servers.raw_http import RawServer
from toolway.cluster.problems import ADVICE, problems
from toolway.v1.status_pb2 import ErrorKind, Status

pytestmark = pytest.mark.anyio


async def kind_of_failure(**fields):
    async with Mounted(**fields) as mount:
        with pytest.raises(BackendError) as failure:
            await mount.backend.discover()
        if "urls" in fields and mount.replicas.last_error:
            assert mount.upstream.report().error_kind == failure.value.kind
    return ErrorKind.Name(failure.value.kind).removeprefix("ERROR_KIND_")


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (lambda request: request.reply(401), "CREDENTIAL"),
        (lambda request: request.reply(404), "PROTOCOL"),
        (lambda request: request.reply(200, b"<html>"), "PROTOCOL"),
        (lambda request: request.reply(503), "UNAVAILABLE"),
        (lambda request: request.writer.close(), "CUT_OFF"),
        (lambda request: (request.open_stream(), request.chunk(b"")), "CUT_OFF"),
    ],
)
async def test_a_servers_answer_gives_the_kind(answer, kind):
    async def handle(request):
        answer(request)

    async with RawServer(handle) as server:
        assert await kind_of_failure(urls=[server.url]) == kind


@pytest.mark.parametrize(
    ("command", "kind"), [(["no-such-program"], "CANNOT_START"), (["sh", "-c", "exit 127"], "EXITED")]
)
async def test_a_program_that_is_missing_differs_from_one_that_exits(command, kind):
    assert await kind_of_failure(command=command) == kind


def test_every_kind_has_advice_and_the_words_of_an_error_choose_none():
    assert set(ADVICE) == set(ErrorKind.values())
    for kind in (*ErrorKind.values(), 999):
        backends = [{"name": "a", "error": text, "error_kind": kind} for text in ("ended", "401 refused")]
        found = [each.advice for each in problems(Status(backends=backends)) if each.about == "backend a"]
        assert found[0] == found[1]


def test_the_kind_of_a_failed_discovery_reaches_the_status_command():
    backends = [
        {"name": "away", "urls": [f"http://127.0.0.1:{free_port()}"]},
        {"name": "missing", "command": ["no-such-program"]},
    ]
    with Gateway({"backends": backends}) as gateway:
        said = gateway.run("status").stdout
    assert ADVICE[ErrorKind.ERROR_KIND_CONNECT] in said
    assert ADVICE[ErrorKind.ERROR_KIND_CANNOT_START] in said
