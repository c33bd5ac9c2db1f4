"""What the model gets of a result that is over its budget."""

import re
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw

from dataplane.errors import Refused
from dataplane.held.contents import Contents, File
from dataplane.held.outline import outline
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.results import Result

RESULT_ID_KEY, NEXT_OFFSET_KEY = "dev.toolway/resultId", "dev.toolway/nextOffset"
# A held file is a resource, named by the result's id and by its place among the result's files.
FILE_URI = re.compile(r"toolway://results/(?P<id>[\w-]+)/(?P<place>[0-9]{1,9})")
# The first part and the outline are there to aim the next read. Each takes this share of the budget at most,
# and so does any other small thing that is shown beside them.
PREVIEW_SHARE = 8
MAX_FIRST_PART_BYTES, MAX_OUTLINE_BYTES = 3_000, 2_400
# The room for one link to a file with its mention in a note, and for the sentence that follows a part.
LINK_BYTES, CONTINUATION_BYTES = 640, 256


class Ways(NamedTuple):
    """What decides the outline, and the advice on reading the rest."""

    # The caller has `run_code` at this endpoint.
    has_scripts: bool = False
    # The result is what a `select` kept of the held one.
    selected: bool = False
    # Without this, JSON is described as any other text is.
    outlined: bool = True


def room_in(budget: int, result: Result) -> int:
    return budget - sum(len(note.encode()) for note in result.notes)


def paged_text(contents: Contents, budget: int) -> bytes:
    """The text that offsets count in. It is the structured content where the text is only a remark on it."""
    text = contents.text
    if not _is_small(contents.others, budget):
        text = b"\n".join([text, *map(bytes, contents.others)])
    return bytes(contents.structured) if _is_remark(contents, budget) else text


def abridged(result: Result, contents: Contents, budget: int, held_id: str | None, ways: Ways) -> Result:
    """The reply in place of `result`. Without an id the result could not be held, which a note must say."""
    most_links = max(budget // PREVIEW_SHARE // LINK_BYTES, 1)
    room = room_in(budget, result) - min(len(contents.files), most_links) * LINK_BYTES
    large, fits = contents.large_files(room), contents.size <= room
    links, about_files = _links(contents.files, large, held_id, most_links)
    kept_meta = contents.meta if _is_small(list(contents.meta.values()), budget) else {}
    meta: dict[str, Any] = kept_meta | ({RESULT_ID_KEY: held_id} if held_id else {})
    fields: dict[str, Any] = {"isError": contents.is_error, "_meta": meta}
    linked = {id(contents.files[place].block) for place in large}
    if fits:
        fields["content"] = [*(block for block in contents.blocks if id(block) not in linked), *links]
        fields |= {"structuredContent": contents.structured} if contents.structured else {}
    else:
        summary = _summary(contents, budget, held_id, ways)
        files = [file.block for file in contents.files if id(file.block) not in linked]
        others = contents.others if _is_small(contents.others, budget) else []
        fields["content"] = [_text(_as_text(summary)), *files, *others, *links]
        fields["structuredContent"] = summary
    return Result(encode(fields), notes=result.notes + about_files)


def part(text: bytes, offset: int, budget: int, *, selected: bool = False) -> bytes:
    """The result with as much of `text` from `offset` on as fits. A negative offset counts from the end."""
    if offset > len(text):
        raise Refused(f"`offset` is past the end: there are {len(text)} bytes.")
    start = _character_start(text, max(len(text) + offset, 0) if offset < 0 else offset)
    end = _end_of_part(text, start, budget - CONTINUATION_BYTES)
    fields: dict[str, Any] = {"content": [_text(text[start:end].decode(errors="replace"))], "isError": False}
    if end < len(text):
        again = "the same select and " * selected
        sentence = f"That was bytes {start} to {end} of {len(text)}. Go on with {again}offset={end}."
        fields["content"].append(_text(sentence))
        fields["_meta"] = {NEXT_OFFSET_KEY: end}
    return encode(fields)


def _summary(contents: Contents, budget: int, held_id: str | None, ways: Ways) -> dict[str, Any]:
    text, share = paged_text(contents, budget), budget // PREVIEW_SHARE
    end = _end_of_part(text, 0, min(share, MAX_FIRST_PART_BYTES))
    summary: dict[str, Any] = {"id": held_id} if held_id else {}
    summary["bytes"] = len(text)
    shape = _outline(contents, min(share, MAX_OUTLINE_BYTES)) if ways.outlined else ""
    if is_json := shape.startswith(("{", "[")):
        summary["outline"] = shape
    else:
        lines = text.count(b"\n") + (not text.endswith(b"\n"))
        summary["outline"] = f"text, {lines} line{'s' * (lines != 1)}"
    if held_id:
        summary["advice"] = _advice(end, is_json, ways)
    if contents.text and _is_remark(contents, budget):
        summary["text"] = contents.text.decode()
    return summary | {"firstPart": text[:end].decode(errors="replace")}


def _outline(contents: Contents, room: int) -> str:
    try:
        return outline(contents.json(), room)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return ""


def _advice(offset: int, is_json: bool, ways: Ways) -> str:
    if ways.selected:
        return (
            "What `select` kept is too large to show. Narrow it, "
            f"or read on with the same select and offset={offset}."
        )
    select = "select (JMESPath) for the fields that you need, or with " * is_json
    script = " To search or count in it, use `await read_result(id)` in run_code." * ways.has_scripts
    return (
        "This result is too large to show, and is held whole. Do not repeat the call. "
        f"Call read_result with this id and {select}offset={offset} to read on.{script}"
    )


def _as_text(summary: dict[str, Any]) -> str:
    lines = (f"{key}: {value}" for key, value in summary.items() if key != "firstPart")
    return "\n".join([*lines, "first part:", summary["firstPart"]])


def _links(
    files: list[File], large: list[int], held_id: str | None, most: int
) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
    """The links that replace large files, and a note on them, since some clients show the model no link."""
    if not large or not held_id:
        return [], ()
    shown = large[:most]
    links: list[dict[str, Any]] = [
        {
            "type": "resource_link",
            "uri": _file_uri(held_id, place),
            "name": f"file {place}",
            "mimeType": files[place].media_type[:100],
            "size": files[place].size,
        }
        for place in shown
    ]
    named = "; ".join(f"{link['uri']} ({link['mimeType']}, {link['size']} bytes)" for link in links)
    more = f" There are {len(files)} files in all, numbered from 0." * (len(shown) < len(large))
    return links, (f"Too large to show, and held as a resource that the client can read: {named}.{more}",)


def file_contents(contents: Contents, held_id: str, place: int) -> bytes:
    """The result of `resources/read` for a held file."""
    if place >= len(contents.files):
        raise Refused("The held result has no such file.")
    file, uri = contents.files[place], _file_uri(held_id, place)
    return encode({"contents": [{"uri": uri, "mimeType": file.media_type, "blob": file.blob}]})


def _file_uri(held_id: str, place: int) -> str:
    return f"toolway://results/{held_id}/{place}"


def _is_remark(contents: Contents, budget: int) -> bool:
    is_short = len(contents.text) <= budget // PREVIEW_SHARE and _is_small(contents.others, budget)
    return is_short and len(contents.structured) > len(contents.text)


def _is_small(blocks: list[Raw], budget: int) -> bool:
    return sum(map(len, blocks)) <= budget // PREVIEW_SHARE


def _end_of_part(text: bytes, start: int, room: int) -> int:
    """A part ends with a line, unless that would leave half of its room unused."""
    if start + room >= len(text):
        return len(text)
    return text.rfind(b"\n", start + room // 2, start + room) + 1 or _character_start(text, start + room)


def _character_start(text: bytes, at: int) -> int:
    while 0 < at < len(text) and text[at] & 0b1100_0000 == 0b1000_0000:
        at -= 1
    return at


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
