"""A client of an OpenAI-compatible chat endpoint."""

import time

import httpx

from toolway.errors import UserError
from toolway.net import clients
from toolway_cli.evaluate.flags import ChatFlags

# A local model on a CPU may need minutes for a long prompt.
REPLY_SECONDS = 600
# The pauses before a request is sent again to an endpoint that says it is busy.
BUSY_SECONDS = (1, 4, 15)


class Chat:
    def __init__(self, url: str, model: str, key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise UserError(f"--chat-url must start with http:// or https://, and {url!r} does not.")
        self.model = model
        # How long the last answer took, without the pauses for a busy endpoint.
        self.seconds = 0.0
        self._url = clients.with_path(url, "/chat/completions")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._client = clients.client(headers=headers, timeout=REPLY_SECONDS)

    @classmethod
    def of(cls, flags: ChatFlags) -> "Chat | None":
        if flags.chat_url and flags.chat_model:
            return cls(flags.chat_url, flags.chat_model, flags.chat_key)
        if flags.chat_url or flags.chat_model:
            raise UserError("--chat-url and --chat-model go together: give both or neither.")
        return None

    def ask(self, system: str, prompt: str) -> str:
        """It sets no temperature and no length, since reasoning models refuse both."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        try:
            for pause in (*BUSY_SECONDS, None):
                reply = self._client.post(self._url, json={"model": self.model, "messages": messages})
                if reply.status_code not in (429, 503) or pause is None:
                    break
                time.sleep(pause)
            if not reply.is_success:
                raise UserError(f"The chat endpoint answered {reply.status_code}: {reply.text[:300]}")
            self.seconds = reply.elapsed.total_seconds()
            return str(reply.json()["choices"][0]["message"]["content"] or "")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"The chat endpoint is unreachable: {error}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise UserError("The chat endpoint's reply is not a chat completion.") from error
