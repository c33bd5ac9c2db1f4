"""Write the config file's JSON Schema and the key tables of docs/config.md from the protos.

With --check, say whether they are out of date instead.
"""

import json
import sys
from pathlib import Path

from toolway.config_keys.schema import json_schema

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARKER = "<!-- The rest is written by scripts/generate_reference.py. -->\n"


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
        about = message.get("description", "") + (
            " Give one of its keys." if "maxProperties" in message else ""
        )
        rows = [
            f"| `{key}` | {type_of(field)} | {field.get('description', '').replace('|', '&#124;')} |"
            for key, field in message["properties"].items()
            if key != "$schema"
        ]
        table = "\n".join(["| Key | Type | Meaning |", "| --- | --- | --- |", *rows])
        if name != "Secret":
            sections += [f"### {name}", about.strip(), table]
    return "".join(f"\n{section}\n" for section in sections if section)


def main() -> None:
    schema = json_schema()
    prose = (DOCS / "config.md").read_text("utf-8").partition(MARKER)[0]
    texts = {
        DOCS / "config.schema.json": json.dumps(schema, indent=2) + "\n",
        DOCS / "config.md": prose + MARKER + tables(schema),
    }
    stale = [path for path, text in texts.items() if path.read_text("utf-8") != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run scripts/generate_reference.py.")
    for path in stale:
        path.write_text(texts[path], "utf-8")


if __name__ == "__main__":
    main()
