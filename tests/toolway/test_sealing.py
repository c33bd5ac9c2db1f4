import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolway.secrets.sealing import BadSeal, KeyRing

OLD, NEW = b"o" * 32, b"n" * 32


@given(st.binary(), st.data())
def test_a_blob_opens_only_whole_and_for_its_purpose(data, draw):
    ring = KeyRing([NEW])
    blob = ring.seal(data, b"session")
    assert ring.open(blob, b"session") == data
    at = draw.draw(st.integers(0, len(blob) - 1))
    flipped = blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :]
    for wrong, purpose in ((flipped, b"session"), (blob[:at], b"session"), (blob, b"secret")):
        with pytest.raises(BadSeal):
            ring.open(wrong, purpose)


def test_a_retired_key_opens_but_no_longer_seals():
    before, after = KeyRing([OLD]), KeyRing([NEW, OLD])
    old, new = before.seal(b"x", b""), after.seal(b"x", b"")
    assert after.open(old, b"") == b"x"
    assert (after.is_current(old), after.is_current(new)) == (False, True)
    with pytest.raises(BadSeal):
        before.open(new, b"")


def test_equal_data_gives_unequal_blobs():
    ring = KeyRing([NEW])
    assert ring.seal(b"x" * 16, b"")[-32:] != ring.seal(b"x" * 16, b"")[-32:]
