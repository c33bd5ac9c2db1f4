"""How often a chat model picks a right tool from a search's reply."""

import json
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from toolway_cli.evaluate.chat import Chat
from toolway_cli.evaluate.progress import bar
from toolway_cli.evaluate.queries import Labelled
from toolway_cli.evaluate.recall import Estimate

INSTRUCTIONS = "You choose the one tool that does a task. Answer with that tool's name and nothing else."


@dataclass(frozen=True, slots=True)
class Selection:
    model: str
    queries: int
    right: Estimate
    # Answers that named none of the tools on offer. They count as wrong.
    unusable: int
    median_seconds: float
    slowest_seconds: float


def measure_selection(
    chat: Chat, queries: Sequence[Labelled], replies: Sequence[str], sample: int
) -> Selection:
    chosen = random.Random(0).sample(range(len(queries)), min(sample, len(queries)))
    picks, seconds = [], []
    with bar(f"Asking {chat.model}", len(chosen)) as advance:
        for index in chosen:
            prompt = f"Tools:\n{replies[index]}\n\nTask: {queries[index].query}\n\nWhich tool does this task?"
            offered = [tool["name"] for tool in json.loads(replies[index])["tools"]]
            picks.append(picked(chat.ask(INSTRUCTIONS, prompt), offered))
            seconds.append(chat.seconds)
            advance(1)
    right = [pick in queries[index].relevant for index, pick in zip(chosen, picks, strict=True)]
    return Selection(
        chat.model,
        len(chosen),
        Estimate.of(right),
        picks.count(None),
        statistics.median(seconds),
        max(seconds),
    )


def picked(answer: str, offered: Sequence[str]) -> str | None:
    """The first tool that the answer names, after any reasoning that it shows."""
    said = re.findall(r"[A-Za-z0-9_-]+", answer.rpartition("</think>")[2])
    return next((word for word in said if word in offered), None)
