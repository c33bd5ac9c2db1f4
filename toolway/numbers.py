"""JSON whose numbers keep every digit. A number that a float would change is a `Decimal`."""

from decimal import Decimal, InvalidOperation

import msgspec

# A number is written out in full where a URL or a form carries it, so its exponent must be bounded.
MAX_EXPONENT = 308


def read_number(text: str) -> float | Decimal:
    """`19.90` is a Decimal too, since a float would drop its last digit."""
    number = float(text)
    if repr(number) == text:
        return number
    try:
        exact = Decimal(text)
    except InvalidOperation:
        exact = None
    if exact is None or abs(exact.adjusted()) > MAX_EXPONENT:
        raise ValueError("Number out of range")
    return number if "e" in text.lower() and exact == Decimal(repr(number)) else exact


def is_whole(number: float | Decimal) -> bool:
    return number.is_integer() if isinstance(number, float) else number == number.to_integral_value()


def as_integer(number: float | Decimal) -> int:
    """By its digits: 1e23 as a float is a little less than that."""
    return int(Decimal(repr(number)) if isinstance(number, float) else number)


decode = msgspec.json.Decoder(float_hook=read_number).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
encode_sorted = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
_scan = msgspec.json.Decoder(msgspec.Raw).decode


def is_json(data: bytes) -> bool:
    """Checks the syntax alone, so a number of any size passes."""
    try:
        _scan(data)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
