"""Write the config file's JSON Schema and the key tables of docs/config.md from the protos, and
docs/reference/limits.md from the constants that reference.toml names.

With --check, say whether they are out of date instead.
"""

import json
import re
import sys
import tomllib
from pathlib import Path

from toolway.config_keys.schema import json_schema

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
SHOWN = tomllib.loads((ROOT / "scripts/reference.toml").read_text("utf-8"))
# The last word of a constant's name gives its unit. A value is shown in the largest unit that divides it.
SIZES = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "bytes": 1}
TIMES = {"d": 86400, "h": 3600, "min": 60, "s": 1}
LENGTHS = {"characters": 1}
UNITS = {
    "BYTES": SIZES,
    "GROWTH": SIZES,
    "SECONDS": TIMES,
    "TIMEOUT": TIMES,
    "DAYS": {"d": 1},
    "CHARACTERS": LENGTHS,
    "CHARS": LENGTHS,
}
MARKER = "<!-- The rest is written by scripts/generate_reference.py. -->\n"


def constant(place: str) -> str:
    """A constant's value in words. Its module is read but not imported."""
    file, name = place.split()
    found = re.search(rf"^{name} = ([\d_ .*<]+)$", (ROOT / file).read_text("utf-8"), re.MULTILINE)
    if not found:
        sys.exit(f"scripts/reference.toml names {name}, which is no plain number in {file}.")
    value = eval(found[1])
    units = UNITS.get(name.rpartition("_")[2], {"": 1})
    unit = next(unit for unit, size in units.items() if value % size == 0)
    return f"{int(value // units[unit]):,} {unit}".strip()


def limits() -> str:
    lines = []
    for title, rows in SHOWN["limits"].items():
        lines += ["", f"## {title}", "", "| What | Limit | Past it |", "| --- | --- | --- |"]
        for what, (place, past_it) in rows.items():
            lines.append(f"| {what} | [{constant(place)}](../../{place.split()[0]}) | {past_it} |")
    return "\n".join(lines) + "\n"


def meaning(message: str, key: str, field: dict) -> str:
    if "description" not in field:
        sys.exit(f"{message}.{key} has no meaning. Give its field a comment in the proto.")
    place = SHOWN["defaults"].get(message, {}).get(key)
    default = f" The default is {constant(place)}." if place else ""
    return field["description"].replace("|", "&#124;") + default


def type_of(schema: dict) -> str:
    [schema] = schema.get("allOf", [schema])
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return "[secret](#secrets)" if name == "Secret" else f"[{name}](#{name.lower()})"
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if "items" in schema:
        return f"list of {type_of(schema['items'])}"
    if "additionalProperties" in schema:
        return f"map to {type_of(schema['additionalProperties'])}"
    return (
        "duration" if "examples" in schema else "text" if isinstance(schema["type"], list) else schema["type"]
    )


def tables(schema: dict) -> str:
    sections = []
    for name, message in {"Top level": schema, **schema["definitions"]}.items():
        if name == "Secret":
            continue
        about = message.get("description", "") + (
            " Give one of its keys." if "maxProperties" in message else ""
        )
        rows = [
            f"| `{key}` | {type_of(field)} | {meaning(name, key, field)} |"
            for key, field in message["properties"].items()
            if key != "$schema"
        ]
        table = "\n".join(["| Key | Type | Meaning |", "| --- | --- | --- |", *rows])
        sections += [f"### {name}", about.strip(), table]
    return "".join(f"\n{section}\n" for section in sections if section)


def main() -> None:
    schema = json_schema()
    texts = {
        DOCS / "config.schema.json": json.dumps(schema, indent=2) + "\n",
    }
    for page, generated in {"config.md": tables(schema), "reference/limits.md": limits()}.items():
        texts[DOCS / page] = (DOCS / page).read_text("utf-8").partition(MARKER)[0] + MARKER + generated
    stale = [path for path, text in texts.items() if path.read_text("utf-8") != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run scripts/generate_reference.py.")
    for path in stale:
        path.write_text(texts[path], "utf-8")


if __name__ == "__main__":
    main()
