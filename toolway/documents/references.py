"""Finds the files that a document's `$ref`s name, and reads those of a local one."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

from toolway.documents import check_size, decode, is_url, parse
from toolway.errors import UserError

_OUTSIDE_REFERENCE = re.compile(r"""\$ref["']?\s*:\s*["']?[^#"'\s]""")
_IN_MAPPING = re.compile(r"[#/]|\.(?:json|ya?ml)$")


def gather(path: Path) -> tuple[str, dict[str, bytes]]:
    """A local document's key, and its content with that of each file in its folder that a `$ref` names.

    A file that is missing or lies outside is left out, which costs only the operations that need it.
    """
    folder = path.parent.resolve()
    try:
        files = {path.name: _read(path)}
        waiting, size = [path.name], len(files[path.name])
        while waiting:
            key = waiting.pop()
            for other in named_files(key, files[key]) - files.keys():
                file = (folder / other).resolve()
                if file.is_relative_to(folder) and file.is_file():
                    files[other] = _read(file)
                    waiting.append(other)
                    size += len(files[other])
                    check_size(path.name, size, len(files))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return path.name, files


def named_files(key: str, data: bytes) -> set[str]:
    """The keys of the other files that this one refers to. A broken file is reported when it is used."""
    with suppress(UserError):
        if _OUTSIDE_REFERENCE.search(decode(data, key)):
            found = _references(parse(data, key, last_key_wins=True))
            return {file_key(key, ref) for ref in found if isinstance(ref, str) and "\0" not in unquote(ref)}
    return set()


def _references(tree: Any) -> Iterator[Any]:
    for each in mappings(tree):
        yield each.get("$ref")
        match each.get("discriminator"):
            case {"mapping": dict(targets)}:
                yield from filter(is_reference, targets.values())


def is_reference(target: Any) -> bool:
    """Whether a value in a discriminator's `mapping` is a reference. Otherwise it is a schema's name."""
    return type(target) is str and bool(_IN_MAPPING.search(target))


def file_key(base: str, reference: str) -> str:
    """The file that `reference` names when it stands in the file `base`: a URL, or a relative path."""
    address = reference.partition("#")[0]
    if not address or ":" in address.partition("/")[0]:
        return address or base
    if is_url(base):
        with suppress(ValueError):
            return urljoin(base, address)
    return posixpath.normpath(posixpath.join(posixpath.dirname(base), unquote(address).replace("\\", "/")))


def mappings(value: Any) -> Iterator[dict[str, Any]]:
    """Every mapping inside `value`, once each, however many aliases it has."""
    waiting: list[Any] = [value] if isinstance(value, dict | list) else []
    seen = set()
    while waiting:
        item = waiting.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, dict):
                yield item
                item = item.values()
            waiting += [inner for inner in item if type(inner) is dict or type(inner) is list]


def _read(file: Path) -> bytes:
    check_size(file.name, file.stat().st_size)
    return file.read_bytes()
