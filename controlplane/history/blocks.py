"""A block of calls. This is a stored format: a change that the release before would misread needs a new
`archive.SCHEMA_VERSION`.

A block is two MessagePack values. `Columns` has one entry for each call in each of its little-endian arrays.
The list of `Frame`s has the calls' audit lines, in the same order.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from toolway.errors import UserError

Array = NDArray[Any]

# A column's codes take two bytes at most.
MAX_BLOCK_CALLS = 65_535
# Reading one line costs the decompression of its frame. Smaller frames are joined, to compress well.
FRAME_CALLS = 1024
# Bounds the memory that one batch takes once it is decompressed.
MAX_BATCH_BYTES = 128 << 20
# A subject with less text in a batch, which is about 50 calls, would take days to fill a history.
BUSY_BYTES = 16 << 10
# A duration is stored as one of 256 steps, of which so many make a doubling.
STEPS_PER_DOUBLING = 8
SHORTEST_MS = 0.01
# Joins a caller's groups into one value of a column.
GROUP_SEPARATOR = "\x1f"


class Numbering(dict[str, int]):
    """Gives each new text the next number."""

    def __missing__(self, text: str) -> int:
        number = self[text] = len(self)
        return number

    def of(self, texts: Iterable[str]) -> Array:
        return np.fromiter(map(self.__getitem__, texts), np.int64)


class Column(msgspec.Struct):
    """Texts that repeat. Each call has the place of its own in `values`."""

    values: list[str]
    codes: bytes

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Column":
        numbering = Numbering()
        return cls._coded(numbering, numbering.of(texts))

    @classmethod
    def joined(cls, columns: Iterable["Column"]) -> "Column":
        numbering = Numbering()
        codes = [numbering.of(column.values).take(column.array) for column in columns]
        return cls._coded(numbering, np.concatenate(codes))

    @classmethod
    def _coded(cls, numbering: Numbering, codes: Array) -> "Column":
        return cls(list(numbering), codes.astype(_code_type(len(numbering))).tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.codes, _code_type(len(self.values)))


def _code_type(values: int) -> str:
    return "u1" if values <= 256 else "<u2"


class Columns(msgspec.Struct):
    # When each call ended, in microseconds since 1970, in eight bytes.
    times: memoryview
    # The step of each call's duration, in one byte.
    steps: memoryview
    # One byte, which is 1 for a search that met doubt.
    doubts: memoryview
    # Each is an encoded `Column`, so that a query decodes only those that it needs.
    texts: dict[str, msgspec.Raw]

    @property
    def time_array(self) -> Array:
        return np.frombuffer(self.times, "<i8")

    def column(self, name: str) -> Column:
        return msgspec.msgpack.decode(self.texts[name], type=Column)


class Frame(msgspec.Struct, array_like=True):
    calls: int
    # One Zstandard frame, in which each line ends with a line break.
    data: memoryview


class Block(msgspec.Struct):
    columns: Columns
    frames: list[Frame]


class _Line(msgspec.Struct, gc=False):
    """The fields of an audit line that have columns."""

    time: datetime
    subject: str
    name: str
    outcome: str
    ms: float
    email: str = ""
    doubt: bool = False


_read_lines = msgspec.json.Decoder(_Line).decode_lines
decode_columns = msgspec.msgpack.Decoder(Columns).decode
decode_frames = msgspec.msgpack.Decoder(list[Frame]).decode


def unpacked(data: bytes) -> bytes:
    """A batch's lines. Raises ValueError or ZstdError."""
    if not 0 <= zstandard.frame_content_size(data) <= MAX_BATCH_BYTES:
        raise ValueError(f"it must state its size, of at most {MAX_BATCH_BYTES:,} bytes")
    return zstandard.decompress(data)


def blocks_of(data: bytes, groups: Mapping[str, Sequence[str]]) -> dict[str, Block]:
    """The calls of a batch. Those of a subject who fills most of it lie apart, under that subject."""
    block, text = _block_of(data, groups)
    if len(text) < BUSY_BYTES:
        return {"": block}
    subjects = block.columns.column("subject")
    ends = np.flatnonzero(np.frombuffer(text, "u1") == ord("\n"))
    sizes = np.bincount(subjects.array, np.diff(ends, prepend=-1))
    busiest = int(sizes.argmax())
    if sizes[busiest] < max(BUSY_BYTES, len(text) / 2):
        return {"": block}
    if len(sizes) == 1:
        return {subjects.values[busiest]: block}
    lines, is_own = text.split(b"\n"), subjects.array == busiest
    return {
        source: _block_of(zstandard.compress(b"\n".join([*itertools.compress(lines, chosen), b""])), groups)[
            0
        ]
        for source, chosen in ((subjects.values[busiest], is_own), ("", ~is_own))
    }


def block_of(data: bytes, groups: Mapping[str, Sequence[str]]) -> Block:
    """The block for a batch's compressed lines. `groups` is by subject."""
    return _block_of(data, groups)[0]


def _block_of(data: bytes, groups: Mapping[str, Sequence[str]]) -> tuple[Block, bytes]:
    try:
        lines = _read_lines(text := unpacked(data))
        if len(lines) != text.count(b"\n") or len(lines) > MAX_BLOCK_CALLS:
            raise ValueError(f"it must have one call on each of at most {MAX_BLOCK_CALLS:,} lines")
        seconds = np.fromiter(map(datetime.timestamp, map(attrgetter("time"), lines)), float)
    except (zstandard.ZstdError, msgspec.DecodeError, ValueError, TypeError) as error:
        raise UserError(f"The batch cannot be read: {error}.") from None
    texts = {
        name: Column.of(map(attrgetter(name), lines)) for name in ("subject", "name", "outcome", "email")
    }
    times = (seconds * 1e6).round().astype("<i8")
    subjects = texts["subject"]
    of_subjects = [GROUP_SEPARATOR.join(groups.get(subject, ())) for subject in subjects.values]
    texts["groups"] = Column.joined([Column(of_subjects, subjects.codes)])
    ms = np.fromiter(map(attrgetter("ms"), lines), float).clip(SHORTEST_MS)
    steps = (np.log2(ms / SHORTEST_MS) * STEPS_PER_DOUBLING).round().clip(max=255).astype("u1")
    doubts = bytes(map(attrgetter("doubt"), lines))
    columns = _columns(times.tobytes(), steps.tobytes(), doubts, texts)
    return Block(columns, [Frame(len(lines), memoryview(data))]), text


def milliseconds(steps: Array) -> Array:
    return SHORTEST_MS * np.exp2(steps / STEPS_PER_DOUBLING)


def merged(blocks: Sequence[Block]) -> Block:
    parts = [block.columns for block in blocks]
    columns = _columns(
        b"".join(part.times for part in parts),
        b"".join(part.steps for part in parts),
        b"".join(part.doubts for part in parts),
        {name: Column.joined(part.column(name) for part in parts) for name in parts[0].texts},
    )
    return Block(columns, list(_joined(frame for block in blocks for frame in block.frames)))


def lines_at(frames: Sequence[Frame], places: Iterable[int]) -> Iterator[bytes]:
    """The lines at these places in a block. Each frame is read once if the places ascend."""
    starts = np.cumsum([0, *(frame.calls for frame in frames)])
    for at, wanted in itertools.groupby(places, lambda place: int(starts.searchsorted(place, "right")) - 1):
        lines = zstandard.decompress(frames[at].data).split(b"\n")
        yield from (lines[place - starts[at]] for place in wanted)


def _columns(times: bytes, steps: bytes, doubts: bytes, texts: Mapping[str, Column]) -> Columns:
    encoded = {name: msgspec.Raw(msgspec.msgpack.encode(column)) for name, column in texts.items()}
    return Columns(memoryview(times), memoryview(steps), memoryview(doubts), encoded)


def _joined(frames: Iterable[Frame]) -> Iterator[Frame]:
    run: list[Frame] = []
    calls = 0
    for frame in frames:
        if run and calls + frame.calls > FRAME_CALLS:
            yield _as_one(run, calls)
            run, calls = [], 0
        run.append(frame)
        calls += frame.calls
    yield _as_one(run, calls)


def _as_one(run: Sequence[Frame], calls: int) -> Frame:
    if len(run) == 1:
        return run[0]
    text = b"".join(zstandard.decompress(frame.data) for frame in run)
    return Frame(calls, memoryview(zstandard.compress(text)))
