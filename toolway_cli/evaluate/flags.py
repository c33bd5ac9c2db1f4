"""The flags of commands that search in their own process, or ask a chat model."""

from dataclasses import dataclass
from typing import Annotated

from toolway_cli.flags import flag


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str | None, flag("The embedding model, as for `toolway up`.", "NAME")] = None
    embedding_url: Annotated[str | None, flag("Embed at this OpenAI-compatible endpoint.", "URL")] = None
    embedding_key: Annotated[str | None, flag("Its API key. Prefer the variable.", "KEY")] = None


@dataclass(frozen=True)
class ChatFlags:
    chat_url: Annotated[str | None, flag("An OpenAI-compatible chat endpoint, up to its /v1.", "URL")] = None
    chat_model: Annotated[str | None, flag("The model's name there.", "NAME")] = None
    chat_key: Annotated[str | None, flag("Its API key. Prefer the variable.", "KEY")] = None
