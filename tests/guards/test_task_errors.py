"""What a backend says of a task outside its result passes the guards too."""

from types import SimpleNamespace

import pytest

from dataplane.calls.record import Record
from dataplane.errors import INTERNAL_ERROR, RpcError
from dataplane.guards.selection import Guards, build_guards
from dataplane.methods.tasks import Tasks, _Found
from dataplane.pipeline import offload
from toolway.identity import ANONYMOUS
from toolway.v1.oversight_pb2 import Guard

pytestmark = pytest.mark.anyio


class FailingTasks(Tasks):
    def __init__(self):
        pass

    async def _find(self, call):
        async def state():
            raise RpcError(INTERNAL_ERROR, "No mailbox for kim@example.com")

        return _Found("id", SimpleNamespace(state=state), None)


@pytest.mark.parametrize("handler", [Tasks.get, Tasks.cancel])
async def test_a_backends_error_about_a_task_is_masked(handler):
    rule = Guard(name="private", inspect=["results"], find=["email"], action="mask")
    guards = await build_guards({rule.name: rule}, Guards(), offload.run)
    call = SimpleNamespace(record=Record(ANONYMOUS, inspection=guards.inspection(ANONYMOUS, "jobs__mail")))
    with pytest.raises(RpcError, match="No mailbox for") as error:
        await handler(FailingTasks(), call)
    assert "kim@" not in error.value.message
