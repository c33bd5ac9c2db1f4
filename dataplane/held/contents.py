"""A tool's result, taken apart by what each part costs a model's context."""

import contextlib
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from dataplane.errors import BackendError
from dataplane.protocol.jsonrpc import Json
from dataplane.protocol.pieces import JsonReply
from toolway.catalog.media_types import OCTETS

# A model pays for an image by its area and not by its bytes, so images have an allowance of their own.
# Common clients refuse a result that is larger than this.
MAX_IMAGE_BYTES = 1_000_000


class _Resource(msgspec.Struct, rename="camel"):
    mime_type: str | None = None
    text: str | None = None
    blob: Raw = Raw()


class _Block(msgspec.Struct, rename="camel"):
    type: str = ""
    text: str = ""
    data: Raw = Raw()
    mime_type: str | None = None
    resource: _Resource | None = None


class _Result(msgspec.Struct, rename="camel"):
    content: list[Raw] | None = None
    structured_content: Raw = Raw()
    is_error: bool | None = None
    result_type: str | None = None
    # PHP writes an empty object as a list.
    meta: dict[str, Raw] | list[Raw] | None = msgspec.field(name="_meta", default=None)


class File(NamedTuple):
    block: Raw
    media_type: str
    # The bytes in base64, as a JSON string.
    blob: Raw
    is_image: bool

    @property
    def size(self) -> int:
        encoded = memoryview(self.blob)[1:-1]
        return len(encoded) * 3 // 4 - bytes(encoded[-2:]).count(b"=")


_read_result = msgspec.json.Decoder(_Result).decode
_read_block = msgspec.json.Decoder(_Block).decode


def _number(text: str) -> float | Decimal:
    """A float, unless that would be another number. Some servers write each float with 17 digits."""
    number = float(text)
    if repr(number) == text:
        return number
    try:
        exact = Decimal(text)
    except ArithmeticError:
        return number
    return number if exact in (Decimal(repr(number)), Decimal(f"{number:.17g}")) else exact


_read_exactly = msgspec.json.Decoder(float_hook=_number).decode


class Contents:
    def __init__(self, result: Json | JsonReply) -> None:
        self.texts: list[str] = []
        self.files: list[File] = []
        # The blocks that are neither text nor a file, such as links.
        self.others: list[Raw] = []
        if isinstance(result, JsonReply) and not result.blocks:
            self.texts, self.text = [result.text.decode()], result.text
            self.blocks: list[Raw] = []
            self.structured: Json = result.structured()
            self.meta: dict[str, Raw] = {}
            self.is_error, self.is_complete = False, True
            return
        try:
            parsed = _read_result(bytes(result) if isinstance(result, JsonReply) else result)
            self.blocks = parsed.content or []
            for block in self.blocks:
                self._sort(block)
        except (msgspec.DecodeError, UnicodeDecodeError) as fault:
            raise BackendError(
                f"The backend sent a result that is not valid MCP: {fault}", sent=True
            ) from None
        self.structured = b"" if parsed.structured_content == Raw(b"null") else parsed.structured_content
        self.is_error, self.meta = bool(parsed.is_error), parsed.meta if isinstance(parsed.meta, dict) else {}
        self.is_complete = parsed.result_type in (None, "complete")

    def _sort(self, encoded: Raw) -> None:
        try:
            block = _read_block(encoded)
        except msgspec.ValidationError:
            block = _Block()
        resource = block.resource
        if block.type == "text":
            self.texts.append(block.text)
        elif resource and resource.text is not None:
            self.texts.append(resource.text)
        elif resource and resource.blob:
            self.files.append(File(encoded, resource.mime_type or OCTETS, resource.blob, False))
        elif block.data:
            self.files.append(File(encoded, block.mime_type or OCTETS, block.data, block.type == "image"))
        else:
            self.others.append(encoded)

    @cached_property
    def text(self) -> bytes:
        return "\n".join(self.texts).encode()

    @cached_property
    def size(self) -> int:
        """The bytes without the files. A client shows either the text or the structured content."""
        return max(len(self.text) + sum(map(len, self.others)), len(self.structured))

    def large_files(self, budget: int) -> list[int]:
        """The places in `files` of those that do not fit beside the rest."""
        room, large = {True: MAX_IMAGE_BYTES, False: budget - self.size}, []
        for place, file in enumerate(self.files):
            if len(file.blob) > room[file.is_image]:
                large.append(place)
            else:
                room[file.is_image] -= len(file.blob)
        return large

    def fits(self, budget: int) -> bool:
        return self.size <= budget and not self.large_files(budget)

    def json(self) -> Raw | list[Raw] | None:
        """The JSON value that `select` works on, still encoded, or None.

        Servers give a list as one block for each item.
        """
        if self.structured:
            return Raw(self.structured)
        found = []
        for text in self.texts:
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                found.append(msgspec.json.decode(text, type=Raw))
        return found[0] if len(found) == 1 else found or None

    def for_script(self) -> Any:
        """The structured content, or else the text. Where there is a file or a link, it is the blocks."""
        if self.structured:
            return _read_exactly(self.structured)
        if self.files or self.others:
            return [_read_exactly(block) for block in self.blocks]
        return "\n".join(self.texts)
