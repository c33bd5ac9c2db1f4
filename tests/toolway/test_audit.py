import json
import os
import threading
from datetime import datetime

import pytest

from tests.support.gateway import wait_until
from toolway import audit
from toolway.audit import Audit, CallLine, payload
from toolway.errors import UserError


def called(name, arguments=None, result=None):
    return CallLine(
        "identity:ada",
        "tools/call",
        name,
        None,
        "ok",
        0,
        arguments=payload(arguments),
        result=payload(result),
    )


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_line_says_who_did_what_under_which_rule(tmp_path):
    log = Audit(tmp_path / "audit")
    log.call(CallLine("identity:ada", "tools/call", "pets__list", "support", "ok", 12.5))
    log.call(CallLine(None, "POST", "/mcp", None, "unauthenticated", 0))
    log.admin("admin#1", "Apply", "toolway.yaml", created=["policies/support"])
    log.close()
    call, refusal, change = lines(tmp_path / "audit")
    assert datetime.fromisoformat(call.pop("time")).tzinfo
    assert call == {
        "event": "call",
        "subject": "identity:ada",
        "method": "tools/call",
        "name": "pets__list",
        "policy": "support",
        "outcome": "ok",
        "ms": 12.5,
    }
    assert (refusal["subject"], refusal["policy"]) == (None, None)
    assert (change["event"], change["created"]) == ("admin", ["policies/support"])
    assert (tmp_path / "audit").stat().st_mode & 0o077 == 0


def test_what_a_caller_sends_cannot_forge_or_break_a_line(tmp_path):
    log = Audit(tmp_path / "audit")
    log.call(called('x\n{"event":"admin"}' + "y" * 5000))
    log.call(called("a", b'{\r\n"text": "1\\n2"}', b'"' + b"z" * 100_000 + b'"'))
    log.call(called("\ud800", b"{not json", {"text": "\ud800"}))
    log.call(called("last"))
    log.close()
    first, second, third, last = lines(tmp_path / "audit")
    assert len(first["name"]) == audit.MAX_NAME_CHARACTERS
    assert (second["arguments"], second["result"]) == ({"text": "1\n2"}, {"omitted_bytes": 100_002})
    assert (third["subject"], last["name"]) == ("identity:ada", "last")


def test_a_rotated_file_is_left_for_a_new_one(tmp_path):
    log = Audit(tmp_path / "audit")
    log.call(called("before"))
    wait_until((tmp_path / "audit").read_bytes)
    (tmp_path / "audit").rename(tmp_path / "audit.1")
    log.call(called("after"))
    log.close()
    assert [[line["name"] for line in lines(tmp_path / f)] for f in ("audit.1", "audit")] == [
        ["before"],
        ["after"],
    ]


def test_a_stalled_reader_holds_up_no_call_and_every_line_is_accounted_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    logs = [Audit(tmp_path / "pipe", 200_000), Audit(tmp_path / "pipe", 200_000)]
    for number in range(10_000):
        logs[number % 2].call(called(str(number)))
    closers = [threading.Thread(target=log.close) for log in logs]
    for closer in closers:
        closer.start()
    os.set_blocking(reader, True)
    with os.fdopen(reader) as pipe:
        written = [json.loads(line) for line in pipe]
    assert any(line["event"] == "lost" for line in written)
    assert sum(line.get("lines", 1) for line in written) == 10_000


def test_a_log_that_cannot_be_opened_stops_the_start(tmp_path):
    with pytest.raises(UserError, match="Cannot open the audit log"):
        Audit(tmp_path / "absent" / "audit")


def test_a_payload_keeps_every_digit(tmp_path):
    log = Audit(tmp_path / "audit")
    log.call(called("pay", b'{"amount": 19.999999999999999999}'))
    log.close()
    assert b"19.999999999999999999" in (tmp_path / "audit").read_bytes()


def test_half_a_line_from_an_earlier_run_is_not_glued_to_the_next(tmp_path):
    (tmp_path / "audit").write_bytes(b'{"event":"call","sub')
    log = Audit(tmp_path / "audit")
    log.call(called("next"))
    log.close()
    assert json.loads((tmp_path / "audit").read_bytes().splitlines()[1])["name"] == "next"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_a_fault_and_what_it_loses_is_counted(caplog):
    log = Audit("/dev/full", 100_000)
    for _ in range(50):
        log.call(called("large", {"text": "x" * 10_000}))
    assert "No space left on device; 4" in wait_until(lambda: log.fault)
    log.close()
    assert "50 lines of the audit log /dev/full could not be written" in caplog.text
