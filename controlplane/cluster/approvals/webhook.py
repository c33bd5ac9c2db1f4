"""Announces new requests in a chat channel. An announcement holds no arguments, since a channel is open."""

import asyncio
import html
import logging
from typing import Any
from urllib.parse import urlsplit

import anyio

from toolway.backoff import Backoff
from toolway.policy.approvals import approvers, caller_of
from toolway.v1.approvals_pb2 import ApprovalRequest

log = logging.getLogger(__name__)

# Bounds the memory and the sockets that a webhook which is down can take. Further announcements are dropped.
MAX_UNSENT = 200
# With the pauses between them, these outlast about half a minute of a chat service's rate limit.
ATTEMPTS = 8
ATTEMPT_SECONDS = 10


def message(url: str, request: ApprovalRequest, pages_url: str) -> dict[str, Any]:
    """Slack shows `text`, and Teams shows the card. Neither reads markup in what a user chose."""
    link = pages_url and pages_url + request.id
    lines = [
        f"A call of {request.tool} by {caller_of(request)} waits.",
        f"It needs approval from {approvers(request.needs)}.",
        f"To read it and decide: toolway approvals list {request.id}",
    ]
    text = html.escape("\n".join([*lines, link]).strip(), quote=False)
    slack = {"text": text, "mrkdwn": False, "unfurl_links": False}
    # To Slack, `attachments` means something else.
    if (urlsplit(url).hostname or "").endswith((".slack.com", ".slack-gov.com")):
        return slack
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        # A TextBlock would read Markdown, and a TextRun does not.
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]} for line in lines],
        "actions": [{"type": "Action.OpenUrl", "title": "Decide", "url": link}] if link else [],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    rules = [need.rule for need in request.needs]
    facts = {"id": request.id, "subject": request.subject, "tool": request.tool, "rules": rules}
    return slack | {"type": "message", "attachments": [attachment], "approval": facts}


class Announcer:
    """No call waits for an announcement, and a request stands whether or not its announcement arrives."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[str, str, dict[str, Any]]] = asyncio.Queue()
        self._unsent = 0

    def announce(self, rule: str, url: str, request: ApprovalRequest, pages_url: str) -> None:
        if self._unsent >= MAX_UNSENT:
            log.warning(
                "The webhook of approvals/%s was not told of %s: too many are unsent", rule, request.id
            )
            return
        self._unsent += 1
        self._queue.put_nowait((rule, url, message(url, request, pages_url)))

    async def run(self) -> None:
        first = await self._queue.get()
        # Most gateways have no webhook, and need not load an HTTP client.
        from toolway.net.clients import async_client

        async with async_client(timeout=None) as client, anyio.create_task_group() as tasks:
            tasks.start_soon(self._send, client, *first)
            while True:
                tasks.start_soon(self._send, client, *await self._queue.get())

    async def _send(self, client: Any, rule: str, url: str, body: dict[str, Any]) -> None:
        """The URL is a secret, so no log line holds it or an error's own text."""
        backoff = Backoff()
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt and backoff.next_pause())
            try:
                async with asyncio.timeout(ATTEMPT_SECONDS), client.stream("POST", url, json=body) as reply:
                    fault = "" if reply.is_success else f"HTTP {reply.status_code}"
                    if not (reply.is_server_error or reply.status_code == 429):
                        break
            except Exception as error:
                fault = type(error).__name__
        self._unsent -= 1
        if fault:
            log.warning("The webhook of approvals/%s failed: %s", rule, fault)
