"""The page on which a signed-in user sees their accounts, and connects and disconnects them."""

from html import escape

from dataplane.credentials.connect import pages
from dataplane.credentials.connect.links import ACCOUNTS, Links
from dataplane.credentials.connect.own_accounts import OwnAccounts
from dataplane.errors import BackendError
from dataplane.http.asgi import Request
from dataplane.http.pages import Page, redirect
from dataplane.http.sign_in.browsers import Browsers, Visit
from toolway.v1.credentials_pb2 import Account

TITLE = "Your connected accounts"


class Overview:
    def __init__(self, links: Links, accounts: OwnAccounts, browsers: Browsers) -> None:
        self._links, self._accounts, self._browsers = links, accounts, browsers

    async def serve(self, request: Request) -> Page | None:
        if request.path.rstrip("/") != ACCOUNTS:
            return None
        visit, here = await self._browsers.signed_in(request), self._links.base_url + ACCOUNTS
        try:
            if request.method == "POST":
                return redirect(await self._act(visit) or here)
            rows = "".join(map(_row, await self._accounts.listed(visit.user)))
        except BackendError as error:
            return pages.failure(503, str(error), action=pages.button("Try again", here), title=TITLE)
        who = f"<p>You are signed in as <strong>{escape(pages.name_of(visit.user))}</strong>. "
        if not rows:
            return visit.page(TITLE, f"{who}None of your tools needs an account of your own.</p>")
        table = f'<form method="post">{visit.csrf_field}<table>{rows}</table></form>'
        return visit.page(
            TITLE, f"{who}Your assistants reach these services under your own account.</p>{table}"
        )

    async def _act(self, visit: Visit) -> str:
        """Gives the link to go to, if any. It is made now, because the page may have been open for long."""
        await self._accounts.disconnect(visit.user, visit.form.get("disconnect", ""))
        return self._accounts.link(visit.user, visit.form.get("connect", ""))


def _row(account: Account) -> str:
    name, buttons = account.backend, ""
    if account.may_connect:
        text = "Reconnect" if account.stored else "Connect"
        buttons += _button("connect", name, text, is_plain=account.connected)
    if account.stored:
        buttons += _button("disconnect", name, "Disconnect", is_plain=True)
    state = escape(account.state + (account.name and f": {account.name}"))
    return (
        f'<tr id="{escape(name)}"><td style="width:45%"><strong>{escape(name)}</strong><br>{state}</td>'
        f'<td style="text-align:right">{buttons}</td></tr>'
    )


def _button(action: str, backend: str, text: str, *, is_plain: bool) -> str:
    return (
        f'<button class="button{" plain" * is_plain}" style="white-space:nowrap" name="{action}" '
        f'value="{escape(backend)}" aria-label="{text} {escape(backend)}">{text}</button>'
    )
