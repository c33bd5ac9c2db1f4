"""What the worker answers outside MCP. Its web pages share one style, hold no script and load nothing."""

from collections.abc import Awaitable, Callable
from html import escape
from typing import NamedTuple

import msgspec

from dataplane.http.asgi import Request

_PRIVATE = [
    (b"cache-control", b"no-store"),
    # With `no-referrer`, browsers would not say from which origin a form comes.
    (b"referrer-policy", b"same-origin"),
]
_HTML = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"x-content-type-options", b"nosniff"),
    # There is no `form-action`, because browsers also hold the redirect that answers a form to it.
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'",
    ),
]
_STYLE = """
:root { color-scheme: light dark; --line: #8885 }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 34rem; margin: 12vh auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25 }
dl { display: grid; grid-template-columns: auto 1fr; gap: .5rem 1.5rem; padding: 1rem;
  border: 1px solid var(--line); border-radius: 8px }
dt { opacity: .7; white-space: nowrap }
dd { margin: 0 }
pre { padding: 1rem; border: 1px solid var(--line); border-radius: 8px; white-space: pre-wrap }
table { width: 100%; border-collapse: collapse }
td, th { padding: .5rem 0; border-bottom: 1px solid var(--line); text-align: left }
input { width: 100%; box-sizing: border-box; font: inherit; padding: .5rem }
#code { font: 600 2rem ui-monospace, monospace; user-select: all }
.button { display: inline-block; margin: .25rem .5rem .25rem 0; padding: .5rem 1.25rem; font: inherit;
  border: 1px solid #1f5fd0; border-radius: 6px; background: #1f5fd0; color: #fff; text-decoration: none;
  cursor: pointer }
.button.plain { border-color: var(--line); background: none; color: inherit }
"""


class Page(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


# Answers a request whose body has been read. None if nothing is at its path.
PageHandler = Callable[[Request], Awaitable[Page | None]]


class PageError(Exception):
    """Ends a request early, with this page as its answer."""

    def __init__(self, answer: Page) -> None:
        self.page = answer


def page(status: int, title: str, html: str) -> Page:
    """`title` is text. Whatever text goes into `html` must be escaped."""
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
    title = escape(title)
    text = f'<!doctype html><html lang="en">{head}<title>{title}</title><main><h1>{title}</h1>{html}</main>'
    return Page(status, [*_HTML, *_PRIVATE], text.encode(errors="replace"))


def problem(status: int, title: str, text: str) -> PageError:
    return PageError(page(status, title, f"<p>{escape(text)}</p>"))


def redirect(url: str) -> Page:
    return Page(303, [(b"location", url.encode()), *_PRIVATE], b"")


def public_json(status: int, value: object) -> Page:
    """For endpoints that take no cookie, which a client in any web page may therefore use."""
    headers = [(b"content-type", b"application/json"), (b"access-control-allow-origin", b"*"), *_PRIVATE]
    return Page(status, headers, msgspec.json.encode(value))
