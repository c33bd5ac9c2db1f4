"""Counts the tokens that search saves against listing every tool."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from dataplane.builtins import BUILT_IN_TOOLS
from retrieval_svc.embedding.download import download_tokenizer
from toolway.catalog import Tool
from toolway.errors import UserError
from toolway_cli.output import note

Counter = Callable[[str], int]


@dataclass(frozen=True, slots=True)
class TokenCounts:
    tokenizer: str
    every_tool: int
    meta_tools: int
    median_reply: int
    # How many times fewer the meta-tools and one search take.
    saving: float


def counter(name: str) -> Counter:
    """`name` is a tokenizer.json or a Hugging Face repository."""
    from tokenizers import Tokenizer

    file = Path(name) if Path(name).is_file() else download_tokenizer(name)
    try:
        tokenizer = Tokenizer.from_file(file).compile()
    except Exception as error:  # The library has no base class for its errors.
        raise UserError(f"{file} is no tokenizer: {error}") from error
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None))


def listing_tokens(tools: Iterable[Tool], count: Counter) -> int:
    """Only what a client passes on to its model: each name, description and input schema."""
    total = 0
    for tool in tools:
        definition = msgspec.json.decode(tool.definition, type=dict[str, msgspec.Raw])
        shown = {key: definition[key] for key in ("description", "inputSchema") if key in definition}
        total += count(msgspec.json.encode({"name": tool.listed, **shown}).decode())
    return total


def measure_tokens(tokenizer: str, tools: Mapping[str, Tool], replies: Sequence[str]) -> TokenCounts | None:
    if tokenizer == "none":
        return None
    try:
        count = counter(tokenizer)
    except UserError as error:
        note(f"Tokens are not counted: {error}")
        return None
    every_tool = listing_tokens(tools.values(), count)
    meta_tools = sum(count(built_in.definition([*tools.values()]).decode()) for built_in in BUILT_IN_TOOLS)
    reply = round(statistics.median(map(count, replies)))
    return TokenCounts(tokenizer, every_tool, meta_tools, reply, every_tool / (meta_tools + reply))
