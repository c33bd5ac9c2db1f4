"""What the guards on definitions leave of a tool, a prompt, or what a backend says of itself."""

import logging
from collections.abc import Sequence

import msgspec

from dataplane.guards.rule import BLOCK, MASK, Rule, in_words
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.guards.scanner import Form

log = logging.getLogger(__name__)

# Bounds the memory of what is remembered. A definition that was dropped is inspected again.
MAX_REMEMBERED = 100_000


class Definitions:
    """Each method gives None for what a guard blocks."""

    def __init__(self) -> None:
        self._inspected: dict[tuple[Rule, bytes], bytes | None] = {}

    def tool(self, rules: Sequence[Rule], tool: Tool) -> Tool | None:
        definition = self.json(rules, tool.listed, tool.definition)
        detail = tool.detail and self.json(rules, tool.listed, tool.detail)
        shape = self.text(rules, tool.listed, tool.reply_shape)
        if definition is None or detail is None or shape is None:
            return None
        if (definition, detail, shape) == (tool.definition, tool.detail, tool.reply_shape):
            return tool
        return msgspec.structs.replace(tool, definition=definition, detail=detail, reply_shape=shape)

    def text(self, rules: Sequence[Rule], name: str, text: str) -> str | None:
        if not (rules and text):
            return text
        json = self.json(rules, name, msgspec.json.encode({"text": text}))
        return None if json is None else str(msgspec.json.decode(json)["text"])

    def json(self, rules: Sequence[Rule], name: str, json: bytes) -> bytes | None:
        for rule in rules:
            if (rule, json) not in self._inspected:
                remember(self._inspected, (rule, json), _inspect(rule, name, json), MAX_REMEMBERED)
            if (inspected := self._inspected[rule, json]) is None:
                return None
            json = inspected
        return json


def _inspect(rule: Rule, name: str, json: bytes) -> bytes | None:
    assert rule.scanner
    masked = rule.scanner.mask(json, Form.MESSAGE)
    if not masked.found:
        return json
    level = logging.INFO if rule.action == MASK else logging.WARNING
    log.log(level, "The guard %s found %s in the definition of %s", rule.name, in_words(masked.found), name)
    return None if rule.action == BLOCK else masked.json if rule.action == MASK else json
