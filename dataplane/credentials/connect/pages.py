"""What a user sees while connecting an account."""

from collections.abc import Sequence
from html import escape
from urllib.parse import urlsplit

from dataplane.credentials.connect.links import Link
from dataplane.http.pages import Page, page
from toolway.identity import Caller

# Keeps a server's own words from crowding out the page.
MAX_DETAIL_CHARACTERS = 600

# What the error codes of RFC 6749 mean for a user.
_REFUSALS = {
    "access_denied": "Access was not allowed, so nothing has changed.",
    "invalid_grant": "The sign-in took too long, or this page was opened twice.",
    "invalid_scope": "The gateway asked for a permission that the provider does not offer. Tell an admin.",
    "invalid_client": "The provider does not recognise this gateway. If that happens again, tell an admin.",
    "server_error": "The provider has a problem at the moment.",
    "temporarily_unavailable": "The provider has a problem at the moment.",
}


def refusal(code: str) -> str:
    return _REFUSALS.get(code, "The provider refused the sign-in. If that happens again, tell an admin.")


def name_of(user: Caller) -> str:
    claims = user.claims
    return str(claims.get("email") or claims.get("preferred_username") or claims.get("name") or user.subject)


def button(text: str, url: str, attributes: str = 'class="button"') -> str:
    return f'<a {attributes} href="{escape(url)}">{escape(text)}</a>'


def _purpose(link: Link, user: Caller | None) -> str:
    backend = escape(link.backend)
    if user:
        return (
            f"<p>You are signed in as <strong>{escape(name_of(user))}</strong>. This lets your assistants "
            f"use your {backend} account through toolway.</p>"
        )
    return (
        f"<p>This lets <strong>{escape(link.subject)}</strong> use your {backend} account through "
        "toolway. If that is not you, or someone else sent you here, close this page.</p>"
    )


def sign_in(link: Link, user: Caller | None, url: str, scopes: Sequence[str]) -> Page:
    facts = f"<dt>Provider</dt><dd>{escape(urlsplit(url).netloc)}</dd>"
    if scopes:
        facts += f"<dt>Permissions</dt><dd>{escape(', '.join(scopes))}</dd>"
    go = button("Continue to sign in", url, 'class="button" id="continue"')
    return page(200, f"Connect {link.backend}", f"{_purpose(link, user)}<dl>{facts}</dl><p>{go}</p>")


def secret_form(link: Link, user: Caller | None, instructions: str, problem: str, csrf_field: str) -> str:
    alert = f'<p role="alert"><strong>{escape(problem)}</strong></p>' if problem else ""
    return (
        f'{_purpose(link, user)}<p>{escape(instructions)}</p>{alert}<form method="post">{csrf_field}'
        f"<label>Your secret for {escape(link.backend)}"
        '<input type="password" name="secret" autocomplete="off" required autofocus></label>'
        '<p><button class="button">Save</button></p></form>'
    )


def confirm(link: Link, code: str) -> Page:
    body = (
        "<p>To finish, give this code to your own assistant, or enter it in the console:</p>"
        f'<p id="code">{escape(code)}</p>'
        f"<p>Never send it, or this page's address, to another person. It lets "
        f"<strong>{escape(link.subject)}</strong> use your {escape(link.backend)} account.</p>"
    )
    return page(200, "One step left", body)


def connected(link: Link, accounts_url: str) -> Page:
    body = f"<p>Your {escape(link.backend)} account is connected. You can go back to your assistant.</p>"
    if link.by_sign_in:
        body += f"<p>{button('See your connected accounts', accounts_url)}</p>"
    return page(200, "Connected", body)


def failure(
    status: int, problem: str, *, label: str = "", detail: str = "", action: str = "", title: str = ""
) -> Page:
    """`label` says what `detail` is. `action` is HTML."""
    body = f"<p>{escape(problem)}</p>"
    if detail:
        body += f"<p>{escape(label)}</p><pre>{escape(detail[:MAX_DETAIL_CHARACTERS])}</pre>"
    return page(status, title or "Not connected", body + (action and f"<p>{action}</p>"))
