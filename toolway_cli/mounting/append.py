"""Adds backends to a config file, and leaves the rest of its text as it was."""

import json
import os
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

import yaml

from toolway import documents
from toolway.errors import UserError
from toolway.secrets.secret_files import secrets_folder
from toolway_cli import locate
from toolway_cli.config.reader import VARIABLE
from toolway_cli.flags import DATA_DIR

SECRET_NAME = re.compile(r"key|token|secret|pass|auth|cred|cookie|pin|pwd", re.IGNORECASE)
# A short word or a path: a setting, and no secret.
SETTING = re.compile(r"[\w. -]{0,15}|/[\w./ -]*")


def append(path: Path, backends: list[dict[str, Any]]) -> None:
    secrets: dict[Path, str] = {}
    draft = path.resolve().with_name(f".{path.name}.new")
    try:
        entries = [_for_file(backend, path.absolute().parent, secrets) for backend in backends]
    except OSError as error:
        raise UserError(f"Cannot write {DATA_DIR}: {error.strerror}.") from None
    try:
        before = path.read_bytes() if path.exists() else b""
        text = _with_entries(
            before.decode("utf-8-sig").replace("\r\n", "\n"), entries, path.suffix == ".json"
        )
        after = (text.replace("\n", "\r\n") if b"\r\n" in before else text).encode()
        tree = documents.parse(before, str(path)) or {}
        if documents.parse(after, str(path)) != tree | {
            "backends": [*(tree.get("backends") or []), *entries]
        }:
            raise ValueError
    except (ValueError, UserError, yaml.YAMLError):
        raise UserError(
            f"Cannot edit {path} safely. Add this under its `backends`:\n\n{_block(entries)}"
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        for file, secret in secrets.items():
            locate.write_private(file, secret.encode())
        draft.write_bytes(after)
        if before:
            shutil.copymode(path, draft)
        draft.replace(path.resolve())
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _for_file(backend: dict[str, Any], folder: Path, secrets: dict[Path, str]) -> dict[str, Any]:
    """Paths become relative to the file, and literal secrets move out of it, since it may be committed."""
    entry = dict(backend)
    for key in ("openapi", "cwd"):
        if key in entry and not documents.is_url(entry[key]) and not os.path.isabs(entry[key]):
            entry[key] = os.path.relpath(entry[key], folder)

    def moved_out(place: str, name: str, value: Any) -> Any:
        text = value.get("value", "") if isinstance(value, dict) else "" if VARIABLE.search(value) else value
        if not text.strip() or (SETTING.fullmatch(text) and not SECRET_NAME.search(name)):
            return value
        locate.make_data_dir(folder / DATA_DIR)
        file = secrets_folder(folder / DATA_DIR) / re.sub(r"[^\w.-]", "_", f"{entry['name']}.{place}.{name}")
        secrets[file] = text
        return {"file": str(file)}

    for place in entry.keys() & {"env", "headers"}:
        entry[place] = {name: moved_out(place, name, value) for name, value in entry[place].items()}
    if header := entry.get("openapi_credential", {}).get("header"):
        entry["openapi_credential"] = {
            "header": header | {"value": moved_out("headers", header["name"], header["value"])}
        }
    return entry


def _block(entries: list[dict[str, Any]]) -> str:
    return yaml.dump(
        entries, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000, default_flow_style=None
    )


class _Dumper(yaml.SafeDumper):
    """Also quotes what only YAML 1.2 takes for a number, such as 1e3."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\.?\d[\d.eExo+-]*$"), list("-+.0123456789")
)


def _with_entries(text: str, entries: list[dict[str, Any]], is_json: bool) -> str:
    root = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    if is_json or (root and getattr(root, "flow_style", False) and text.lstrip().startswith("{")):
        tree = json.loads(text or "{}")
        tree["backends"] = [*(tree.get("backends") or []), *entries]
        return json.dumps(tree, indent=2, ensure_ascii=False) + "\n"
    text += "\n" if text and not text.endswith("\n") else ""
    listed = next((value for key, value in root.value if key.value == "backends"), None) if root else None
    if listed is None:
        return f"{text}backends:\n{textwrap.indent(_block(entries), '  ')}"
    if not listed.value or isinstance(listed, yaml.ScalarNode):
        head, tail = text[: listed.start_mark.index].rstrip(" "), text[listed.end_mark.index :]
        comment, _, tail = tail.partition("\n")
        return f"{head}{comment}\n{textwrap.indent(_block(entries), '  ')}{tail}"
    if listed.flow_style:
        end = listed.value[-1].end_mark.index
        return text[:end] + "".join(f", {json.dumps(entry)}" for entry in entries) + text[end:]
    # After the line of the last value, and so above any comment that heads the next key.
    last = listed
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    end = text.index("\n", last.end_mark.index - 1) + 1
    return text[:end] + textwrap.indent(_block(entries), " " * listed.start_mark.column) + text[end:]
