"""Turns the parsed config file into protobuf's strict JSON form, led by the descriptors.

It takes the spellings that people use, resolves secrets, and knows the place of every fault.
"""

import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from toolway import documents
from toolway.config_keys import fields
from toolway.errors import UserError, nearest
from toolway.secrets.stand_ins import stand_in
from toolway.v1.common_pb2 import Secret

Place = tuple[str | int, ...]

VARIABLE = re.compile(r"\$\{(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?\}")
PREFIXED_VARIABLE = re.compile(VARIABLE.pattern.replace("(?:env:)?", "env:"))
UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400, "w": 604800}
UNITS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) *([a-z]+) *")
# Ten years. Anything longer is a slip, and far longer overflows the timers.
MAX_SECONDS = 10 * 366 * 86400
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Lists whose single value may hold a comma. In any other, `a, b` is a list that lacks its brackets.
WITH_COMMAS = ("overlays", "patterns", "scopes", "urls")


class Fault(Exception):
    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


class _Missing(Fault):
    """A variable or a secret's file is not at hand."""


class Reader:
    def __init__(self, folder: Path, spelling: Callable[[Place], str], *, stand_ins: bool = False) -> None:
        self._folder, self._stand_ins = folder, stand_ins
        # Gives a number or truth value as it was typed: 1.10 as text is not "1.1".
        self._spelling = spelling
        # The secrets and overlays that were read or sought.
        self.files: set[Path] = set()
        self.secret_files: set[Path] = set()

    def message(self, value: Any, message: Descriptor, place: Place) -> dict[str, Any]:
        known = fields.keys(message)
        if not isinstance(value, dict):
            raise Fault(
                place, f"expected keys such as {', '.join(list(known)[:3])}, but found {_kind(value)}."
            )
        result: dict[str, Any] = {}
        taken: dict[str, str] = {}
        for key, item in value.items():
            field = known.get(key) or known.get(re.sub(r"(?<=[a-z])([A-Z])|-", r"_\1", str(key)).lower())
            if field is None:
                advice = "Put the arguments in `command`, after the program." if key == "args" else ""
                raise Fault(
                    (*place, key),
                    f"unknown key {key!r}." + (f" {advice}" if advice else nearest(key, known, or_all=True)),
                )
            slot = field.containing_oneof.name if field.containing_oneof else field.name
            if taken.setdefault(slot, key) != key:
                raise Fault((*place, key), f"give only one of {taken[slot]!r} and {key!r}.")
            # An empty `when`, `credential` or `scope` must not quietly mean that there is none.
            if item is not None and (field.name, item) not in (("when", ""), ("scope", [])):
                result[field.name] = self._field(item, field, (*place, key))
            elif field.name == "scope" or not (field.is_repeated or field.name == "description"):
                raise Fault((*place, key), "has no value. Give it one, or remove the key.")
        return result

    def _field(self, value: Any, field: FieldDescriptor, place: Place) -> Any:
        if entry := fields.map_value(field):
            if not isinstance(value, dict):
                raise Fault(place, f"expected `NAME: value` pairs, but found {_kind(value)}.")
            return {str(key): self._single(item, entry, (*place, key)) for key, item in value.items()}
        if not field.is_repeated:
            return self._single(value, field, place)
        if isinstance(value, list):
            return [self._single(item, field, (*place, index)) for index, item in enumerate(value)]
        if field.full_name == fields.COMMAND and isinstance(value, str):
            try:
                return [self._expanded(word, place) for word in shlex.split(value)]
            except ValueError as error:
                raise Fault(place, f"{str(error).lower()}. Write the command as a list of words.") from None
        if isinstance(value, dict) and len(place) == 1 and "name" not in value:
            return [
                {"name": name} | self._single(item, field, (*place, name)) for name, item in value.items()
            ]
        if isinstance(value, str) and "," in value and not (field.message_type or field.name in WITH_COMMAS):
            raise Fault(place, "write several values as [a, b], or one that holds a comma as ['a, b'].")
        return [self._single(value, field, place)]

    def _single(self, value: Any, field: FieldDescriptor, place: Place) -> Any:
        if message := field.message_type:
            match message.full_name:
                case fields.SECRET:
                    if isinstance(value, dict) and list(value) == ["redacted"]:
                        return self.message(value, message, place)
                    try:
                        return {"value": self._secret(value, field, place)}
                    except _Missing:
                        if not self._stand_ins:
                            raise
                        return {"value": stand_in()}
                case fields.DURATION:
                    return f"{_seconds(self._text(value, place), place):.9f}s"
                case fields.STRUCT if isinstance(value, dict):
                    return _exact(value, place)
                case fields.STRUCT:
                    raise Fault(place, f"expected `NAME: value` pairs, but found {_kind(value)}.")
            return self.message(value, message, place)
        if field.full_name == fields.ISSUER_CA:
            return self._secret(value, field, place)
        if field.full_name == fields.OVERLAYS:
            return self._overlay(value, place)
        if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            text, choices = self._text(value, place), fields.choices(field)
            if choices and text not in choices:
                raise Fault(place, f"unknown value {text!r}.{nearest(text, choices, or_all=True)}")
            return self._expanded(text, place) if field.full_name in fields.EXPANDED else text
        if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
            if str(value).lower() not in TRUTHS:
                raise Fault(place, f"expected true or false, but found {_kind(value)}.")
            return TRUTHS[str(value).lower()]
        whole = fields.INTEGERS.get(field.cpp_type)
        typed = self._spelling(place) if isinstance(value, float) else str(value)
        # In many countries 1.000 is a thousand.
        if whole and re.fullmatch(r"\d{1,3}([.,]\d{3})+", typed):
            raise Fault(place, f"write {typed} as a whole number, without a point or comma.")
        return _number(value, whole, place)

    def _text(self, value: Any, place: Place) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, int | float):
            return self._spelling(place)
        hint = " If it holds a colon, put it in quotes." if isinstance(value, dict) else ""
        raise Fault(place, f"expected text, but found {_kind(value)}.{hint}")

    def _overlay(self, value: Any, place: Place) -> str:
        from toolway.documents.overlays import read_overlay

        name = "the overlay"
        text = json.dumps(value, indent=1) if isinstance(value, dict) else self._text(value, place)
        if documents.is_url(text):
            raise Fault(place, "an overlay is a file, or is written here. Download this one first.")
        try:
            if "\n" not in text and not text.startswith("{"):
                name, path = text, self._folder / os.path.expanduser(text)
                self.files.add(path)
                text = documents.decode(path.read_bytes(), name)
            read_overlay(text.encode(), name)
        except OSError as error:
            raise Fault(place, f"cannot read {error.filename}: {error.strerror}.") from None
        except UserError as error:
            raise Fault(place, str(error)) from None
        return text

    def _expanded(self, text: str, place: Place) -> str:
        """A command may hold `${NAME}` for its own shell, so only `${env:NAME}` is ours there."""
        pattern = PREFIXED_VARIABLE if "command" in place[-2:] else VARIABLE
        return pattern.sub(lambda found: self._variable(found[1], place, found[2]), text)

    def _secret(self, value: Any, field: FieldDescriptor, place: Place) -> str:
        if not isinstance(value, dict):
            text = self._text(value, place)
            if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", text):
                raise Fault(
                    place, f"write {{env: {text[1:]}}} for the variable, or {{value: ...}} for this text."
                )
            text = VARIABLE.sub(lambda found: self._variable(found[1], place, found[2]), text)
            is_path = (field.name == "ca" or place[-2] == "tls") and "-----BEGIN" not in text
            return self._secret_file(text, place) if is_path else text
        if "user_secret" in value:
            settings = f"{{variable: {place[-1]}}}" if place[-2] == "env" else "{}"
            settings = f"{{header: {place[-1]}}}" if place[-2] == "headers" else settings
            raise Fault(
                place,
                f"for each user's own secret, give the backend `credential: {{user_secret: {settings}}}` "
                "in place of this.",
            )
        match self.message(value, Secret.DESCRIPTOR, place):
            case {"env": name}:
                return self._variable(name, place)
            case {"file": name}:
                return self._secret_file(name, place)
            case {"value": str(text)}:
                return text
        raise Fault(place, "a secret is {env: NAME} or {file: PATH}.")

    def _variable(self, name: str, place: Place, default: str | None = None) -> str:
        if text := os.environ.get(name, "").strip("\r\n"):
            return text
        if default is None:
            state = "empty" if name in os.environ else "not set"
            raise _Missing(place, f"the environment variable {name} is {state}.")
        return default

    def _secret_file(self, name: str, place: Place) -> str:
        path = self._folder / os.path.expanduser(name)
        self.files.add(path)
        self.secret_files.add(path)
        try:
            whole = path.read_text("utf-8-sig")
        except OSError as error:
            raise _Missing(place, f"cannot read {path}: {error.strerror}.") from None
        except ValueError:
            raise Fault(place, f"{path} is not UTF-8 text.") from None
        if not (text := whole.strip()):
            raise Fault(place, f"{path} is empty.")
        # A server may hand a key of several lines to OpenSSH, which refuses one without its last line break.
        return whole if "\n" in text and place[-2] == "env" else text


def _kind(value: Any) -> str:
    """Never the value itself, which may be a secret in the wrong place."""
    kinds = {
        dict: "keys and values",
        list: "a list",
        str: "text",
        bool: "true or false",
        type(None): "nothing",
    }
    return kinds.get(type(value), "a number")


def _number(value: Any, whole: range | None, place: Place) -> int | float:
    try:
        number = float(str(value))
    except ValueError:
        raise Fault(place, f"expected a number, but found {_kind(value)}.") from None
    if whole is None and abs(number) < float("inf"):
        return number
    if whole is None:
        raise Fault(place, "expected a finite number.")
    if not number.is_integer() or int(number) not in whole:
        raise Fault(place, f"expected a whole number from {whole.start} to {whole.stop - 1}.")
    return int(number)


def _seconds(text: str, place: Place) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise Fault(place, str(error)) from None


def parse_seconds(text: str) -> float:
    spelled = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", spelled):
        spelled += "s"
    parts = [
        (float(n), UNITS.get(unit) or UNITS.get(unit.removesuffix("s")))
        for n, unit in DURATION_PART.findall(spelled)
    ]
    if not parts or DURATION_PART.sub("", spelled) or not all(unit for _, unit in parts):
        raise ValueError(
            f"{text!r} is not a duration. Write seconds, or such as 500ms, 30s, 5m, 1h30m or 7d."
        )
    seconds = sum(count * (unit or 0) for count, unit in parts)
    if seconds > MAX_SECONDS:
        raise ValueError(f"{text} is longer than ten years.")
    return seconds


def _exact(value: Any, place: Place) -> Any:
    """A Struct holds numbers as doubles, which would quietly round a long id."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _exact(item, (*place, key))
    elif isinstance(value, int | float) and not abs(value) <= 2**53:
        raise Fault(place, "this number is too large to keep exactly. Put it in quotes.")
    return value
