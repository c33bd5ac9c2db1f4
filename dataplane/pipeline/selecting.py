"""`select`: keeps the part of a JSON result that a JMESPath expression names.

A helper process imports this module for its first job, so it must not import the rest of the worker.
"""

import contextlib
import decimal
import math
from collections import deque
from functools import lru_cache
from itertools import islice
from typing import Any

import jmespath
import msgspec
from jmespath.exceptions import JMESPathError
from jmespath.visitor import TreeInterpreter

from dataplane.errors import Refused
from dataplane.pipeline import offload
from dataplane.protocol.jsonrpc import Json
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import Result

# Bounds the work of parsing an expression.
MAX_EXPRESSION_CHARACTERS = 1_000
# An expression can double its data at each step, so its work is bounded. The work is
# counted in values visited or produced: this much, and this much more for each byte of the result.
BASE_WORK, WORK_PER_BYTE = 100_000, 2
# This much work, on a result with this many values, takes about 20 ms. More is done in a helper process.
INLINE_WORK, MAX_INLINE_VALUES = 15_000, 40_000
# A sum is exact up to this many digits.
SUM_DIGITS = 100
# These keep the note on a miss short.
MAX_NAMED_MISSES, MAX_NAMED_KEYS = 3, 40

# It shows what models get wrong: how to write a number, a text and a choice of fields.
_EXAMPLE = "items[?size > `5` && state == 'open'].{id: id, name: name}"

# JMESPath knows a number by the name of its class. This one is a float that remembers its digits.
_Exact: Any = type("float", (float,), {"__slots__": ("text",)})


def _number(text: str) -> float:
    number = float(text)
    if repr(number) != text:
        number = _Exact(number)
        number.text = text
    return number


_encode = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text)).encode
_decode = msgspec.json.Decoder(float_hook=_number).decode


class _Result(msgspec.Struct, rename="camel"):
    content: list[Any] = []
    structured_content: Any = msgspec.UNSET
    is_error: Any = False
    result_type: Any = "complete"


_decode_result = msgspec.json.Decoder(_Result, float_hook=_number).decode


class _TooMuchWork(Exception):
    pass


class _Metered(TreeInterpreter):
    def __init__(self, work: int) -> None:
        super().__init__()
        self._left = work
        self._found: set[str] = set()
        # For each name, the first value in which it was looked up in vain.
        self._missed: dict[str, Any] = {}

    def misses(self) -> list[tuple[str, Any]]:
        """The names that were looked up and never found."""
        return [(name, place) for name, place in self._missed.items() if name not in self._found]

    def visit_field(self, node: Any, value: Any) -> Any:
        name = node["value"]
        if type(value) is dict and name in value:
            self._found.add(name)
            return value[name]
        if value is not None:
            self._missed.setdefault(name, value)
        return None

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        value = super().visit(node, *args, **kwargs)
        self._left -= 1
        # These can hold one value twice. Charging for what they hold keeps later steps in proportion.
        if node["type"] in ("multi_select_list", "multi_select_dict", "function_expression", "literal"):
            self._left -= len(_encode(value)) // 8
        if self._left < 0:
            raise _TooMuchWork
        return value

    def visit_function_expression(self, node: Any, value: Any) -> Any:
        arguments = [self.visit(child, value) for child in node["children"]]
        if node["value"] == "join" and [type(each) for each in arguments] == [str, list]:
            self._left -= len(arguments[0]) * len(arguments[1]) // 8
        if node["value"] != "length":
            self._left -= sum(len(each) for each in arguments if type(each) is list) // 8
        if self._left < 0:
            raise _TooMuchWork
        result = self._functions.call_function(node["value"], arguments)  # type: ignore[attr-defined]
        return _with_every_digit(node["value"], arguments[0], result)


def _with_every_digit(function: str, argument: Any, result: Any) -> Any:
    """These functions would round numbers to what a float holds."""
    if function == "to_string" and type(argument) is not str:
        return _encode(argument).decode()
    if function in ("ceil", "floor"):
        return getattr(math, function)(decimal.Decimal(_encode(argument).decode()))
    if type(result) is not float:
        return result
    if function == "to_number" and type(argument) is str:
        with contextlib.suppress(msgspec.DecodeError):
            return _decode(argument)
    if function == "abs":
        return _decode(_encode(argument).removeprefix(b"-"))
    if function == "sum":
        with decimal.localcontext(prec=SUM_DIGITS):
            return _number(str(sum(decimal.Decimal(_encode(each).decode()) for each in argument)))
    return result


@lru_cache(maxsize=256)
def _parsed(expression: str) -> Any:
    try:
        return jmespath.compile(expression).parsed
    except (JMESPathError, RecursionError) as error:
        raise Refused(f"`select` is not a JMESPath expression, such as {_EXAMPLE}: {error}") from None


async def select_for(subject: str, result: Result, expression: str) -> Result:
    """`select` for a caller. Work that would hold up other calls is done in a helper process."""
    if not offload.is_large(result.data, values=MAX_INLINE_VALUES):
        with contextlib.suppress(_TooMuchWork):
            return _select(result, expression, INLINE_WORK)
    try:
        plain = Result(result.body)
        json, notes = await offload.run(subject, _select_plainly, plain, expression, size=len(plain.body))
    except offload.TooMuchWork as error:
        return result.noted(f"`select` was not applied: {error}.")
    return Result(result.body if json is None else json, None, result.rename, (*result.notes, *notes))


def _select_plainly(result: Result, expression: str) -> tuple[Json | None, tuple[str, ...]]:
    """The new JSON, unless it is unchanged, and the notes."""
    selected = select(result, expression)
    return None if selected.body is result.body else selected.json, selected.notes


def check(expression: Any) -> None:
    """Refuses a bad expression, before the call is made."""
    if type(expression) is not str or len(expression) > MAX_EXPRESSION_CHARACTERS:
        raise Refused(
            f"`select` must be a JMESPath expression of at most {MAX_EXPRESSION_CHARACTERS} characters."
        )
    _parsed(expression)


def select(result: Result, expression: str) -> Result:
    """The call has run by now. So an expression that fails gives the whole result, with a note."""
    try:
        return _select(result, expression, BASE_WORK + WORK_PER_BYTE * len(result.body) // 8)
    except _TooMuchWork:
        return result.noted("`select` was not applied: it takes too much work.")


def _select(result: Result, expression: str, work: int) -> Result:
    if isinstance(reply := result.body, JsonReply):
        # The text is a copy of the value, so it need not be read.
        json: Json = b'{"content":[%b],"structuredContent":%b,"isError":false}' % (
            reply.blocks[1:],
            reply.structured(),
        )
    else:
        json = reply
    try:
        parsed = _decode_result(json)
    except (msgspec.DecodeError, RecursionError):
        return result
    if parsed.is_error or parsed.result_type != "complete":
        return result
    value, others = _json_of(parsed)
    if value is msgspec.UNSET:
        return result.noted("`select` was not applied: the result is not JSON.")
    interpreter, tree = _Metered(work), _parsed(expression)
    # A list is wrapped as `result`, and models write both `result[].id` and `[].id`.
    if type(value) is dict and value.keys() == {"result"} and not _starts_at_result(tree):
        value = value["result"]
    try:
        kept = interpreter.visit(tree, value)
    except RecursionError:
        return result.noted("`select` was not applied: it takes too much work.")
    except (JMESPathError, TypeError, ValueError, ArithmeticError) as error:
        return result.noted(f"`select` was not applied: {str(error)[:200]}")
    selected = {
        "content": [{"type": "text", "text": _encode(kept).decode()}, *others],
        "structuredContent": kept if type(kept) is dict else {"result": kept},
    }
    result = result.replaced(_encode(msgspec.json.decode(json, type=dict[str, msgspec.Raw]) | selected))
    note = _what_missed(kept, value, interpreter.misses())
    return result.noted(note) if note else result


def _what_missed(kept: Any, value: Any, misses: list[tuple[str, Any]]) -> str:
    """JMESPath gives null or an empty list for a wrong name, which a model would take for the answer."""
    causes = [f"There is no `{name}` in {_outline(place)}." for name, place in misses[:MAX_NAMED_MISSES]]
    if value and (kept is None or kept == []):
        return " ".join(["`select` matched nothing.", *(causes or [f"The result is {_outline(value)}."])])
    return " ".join(["Part of `select` matched nothing.", *causes]) if causes else ""


def _outline(value: Any) -> str:
    if type(value) is dict and value:
        more = ", …" if len(value) > MAX_NAMED_KEYS else ""
        return f"an object with the keys {', '.join(key[:64] for key in islice(value, MAX_NAMED_KEYS))}{more}"
    if type(value) is list and value:
        first = f", the first of which is {_outline(value[0])}" if type(value[0]) is dict else ""
        return f"a list of {len(value)} items{first}"
    return "a string" if type(value) is str else _encode(value).decode()


def _starts_at_result(node: Any) -> bool:
    if node["type"] == "field":
        return bool(node["value"] == "result")
    children = [child for child in node["children"] if type(child) is dict]
    applies_all_to_root = node["type"].startswith(("multi_select", "function", "or_", "and_", "comparator"))
    return any(map(_starts_at_result, children if applies_all_to_root else children[:1]))


def _json_of(result: _Result) -> tuple[Any, list[Any]]:
    """The result's JSON value, and the content that is not a copy of it."""
    parsed = list(map(_json_in, result.content))
    if (value := result.structured_content) is msgspec.UNSET:
        # Servers give a list as one block for each item.
        found = [each for each in parsed if each is not msgspec.UNSET]
        others = [block for block, each in zip(result.content, parsed, strict=True) if each is msgspec.UNSET]
        return found[0] if len(found) == 1 else found or msgspec.UNSET, others
    inner = value["result"] if type(value) is dict and value.keys() == {"result"} else value
    items, others = deque(inner if type(inner) is list else ()), []
    for block, each in zip(result.content, parsed, strict=True):
        readings = (each, block["text"]) if type(block) is dict and "text" in block else ()
        if items and items[0] in readings:
            items.popleft()
        elif value not in readings and inner not in readings:
            others.append(block)
    return value, others


def _json_in(block: Any) -> Any:
    if type(block) is dict and type(text := block.get("text")) is str:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return _decode(text)
    return msgspec.UNSET
