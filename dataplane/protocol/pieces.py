"""Spares copies of a large result, by working on it in pieces.

The system gives a large block of memory page by page, so one copy of a large result costs more than
receiving it did, and no other call runs meanwhile.
"""

import codecs
from collections.abc import Iterator

import msgspec
from msgspec.json import encode

# Text is worked on in pieces that fit the processor's cache.
PIECE_BYTES = 128 << 10
# What a `JsonReply` says besides its content.
SUCCEEDED = b'{"isError":false}'
_OPENING = b'{"content":[{"type":"text","text":'


class JsonReply(msgspec.Struct, frozen=True, gc=False):
    """A tool's result that gives one JSON value twice, as text and as structured content.

    Steps work on the one value. The result itself is written out only when something asks for its bytes.
    """

    # Valid JSON in UTF-8, as the backend laid it out.
    text: bytes
    # The same JSON on one line. It is often the same object.
    value: bytes
    # Further blocks of content, each after a comma.
    blocks: bytes = b""

    def __len__(self) -> int:
        """About that of the result, whose text also has escapes."""
        return len(self.text) + len(self.value) + len(self.blocks)

    def __bytes__(self) -> bytes:
        return b"".join((_OPENING, encode(self.text.decode()), *self._after_text(SUCCEEDED)))

    def structured(self) -> bytes:
        return b"".join(self._structured())

    def pieces(self, others: bytes) -> Iterator[bytes]:
        """The result, with the members of the object `others` after its content."""
        yield _OPENING + b'"'
        for text in decoded_in_pieces(self.text):
            yield encode(text)[1:-1]
        for part in (b'"', *self._after_text(others)):
            for at in range(0, len(part), PIECE_BYTES):
                yield part[at : at + PIECE_BYTES]

    def _after_text(self, others: bytes) -> tuple[bytes, ...]:
        return b'}%b],"structuredContent":' % self.blocks, *self._structured(), b",", others[1:]

    def _structured(self) -> tuple[bytes, ...]:
        return (self.value,) if self.value.startswith(b"{") else (b'{"result":', self.value, b"}")


def decoded_in_pieces(data: bytes | bytearray) -> Iterator[str]:
    """Raises `UnicodeDecodeError` when it comes to a byte that is not UTF-8."""
    view, at = memoryview(data), 0
    while at < len(data):
        text, used = codecs.utf_8_decode(view[at : at + PIECE_BYTES], "strict", at + PIECE_BYTES >= len(data))
        at += used
        yield text
