"""Audit lines and batches, as a worker makes them."""

import secrets
import time
from datetime import UTC, datetime

import zstandard

from toolway.audit import CallLine, encode_lines
from toolway.v1.history_pb2 import CallBatch, PartQuery

GROUPS = {"identity:ann": ["finance", "staff"], "identity:bob": ["staff"]}


def line(tool="pay__refund", who="ann", outcome="ok", ms=5.0, at=None, **more):
    ended = datetime.fromtimestamp(time.time() if at is None else at, UTC)
    return CallLine(f"identity:{who}", "tools/call", tool, None, outcome, ms, ended, **more)


def batch(lines, **more):
    groups = {subject: {"names": names} for subject, names in GROUPS.items()}
    data = zstandard.compress(encode_lines(lines))
    return CallBatch(id=secrets.token_hex(8), lines=data, groups=groups, **more)


def query(since=0, until=2**33, scope=("*",), newest=0, by="", bucket=0, **more):
    asked = {"since": {"seconds": since}, "until": {"seconds": until}} | more
    return PartQuery(filter=asked, scope=scope, newest=newest, by=by, bucket_seconds=bucket)
