"""The page on which a signed-in user sees their accounts, and connects and disconnects them."""

import asyncio
from collections.abc import Callable
from html import escape

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.connect import pages
from dataplane.credentials.connect.links import ACCOUNTS, Links
from dataplane.credentials.grants import Standing
from dataplane.errors import BackendError
from dataplane.http.asgi import Request
from dataplane.http.pages import Page, redirect
from dataplane.http.sign_in.browsers import Browsers, Visit
from toolway.identity import Caller

TITLE = "Your connected accounts"
_STANDINGS = {
    Standing.ABSENT: "Not connected",
    Standing.CONNECTED: "Connected",
    Standing.ENDED: "Expired or revoked",
    Standing.REJECTED: "Rejected by the service",
}


class Overview:
    """`reaches` says whether a user may use a backend. Any other is shown only while it holds an account."""

    def __init__(
        self,
        links: Links,
        accounts: Callable[[], list[Accounts]],
        browsers: Browsers,
        reaches: Callable[[Caller, str], bool],
    ) -> None:
        self._links, self._accounts, self._browsers, self._reaches = links, accounts, browsers, reaches

    async def serve(self, request: Request) -> Page | None:
        if request.path.rstrip("/") != ACCOUNTS:
            return None
        visit, here = await self._browsers.signed_in(request), self._links.base_url + ACCOUNTS
        try:
            if request.method == "POST":
                return redirect(await self._act(visit) or here)
            rows = "".join(await asyncio.gather(*(self._row(each, visit) for each in self._accounts())))
        except BackendError as error:
            return pages.failure(503, str(error), action=pages.button("Try again", here), title=TITLE)
        who = f"<p>You are signed in as <strong>{escape(pages.name_of(visit.user))}</strong>. "
        if not rows:
            return visit.page(TITLE, f"{who}None of your tools needs an account of your own.</p>")
        table = f'<form method="post">{visit.csrf_field}<table>{rows}</table></form>'
        return visit.page(
            TITLE, f"{who}Your assistants reach these services under your own account.</p>{table}"
        )

    async def _act(self, visit: Visit) -> str | None:
        """Gives the link to go to, if any. It is made now, because the page may have been open for long."""
        for accounts in self._accounts():
            if accounts.name == visit.form.get("disconnect"):
                await accounts.disconnect(visit.user)
            elif accounts.name == visit.form.get("connect") and self._reaches(visit.user, accounts.name):
                return self._links.new(accounts.name, visit.user)
        return None

    async def _row(self, accounts: Accounts, visit: Visit) -> str:
        (standing, account), name = await accounts.standing(visit.user), accounts.name
        buttons = ""
        if self._reaches(visit.user, name):
            text = "Connect" if standing is Standing.ABSENT else "Reconnect"
            buttons += _button("connect", name, text, is_plain=standing is Standing.CONNECTED)
        if standing is not Standing.ABSENT:
            buttons += _button("disconnect", name, "Disconnect", is_plain=True)
        state = escape(_STANDINGS[standing] + (account and f": {account}"))
        return buttons and (
            f'<tr id="{escape(name)}"><td style="width:45%"><strong>{escape(name)}</strong><br>{state}</td>'
            f'<td style="text-align:right">{buttons}</td></tr>'
        )


def _button(action: str, backend: str, text: str, *, is_plain: bool) -> str:
    return (
        f'<button class="button{" plain" * is_plain}" style="white-space:nowrap" name="{action}" '
        f'value="{escape(backend)}" aria-label="{text} {escape(backend)}">{text}</button>'
    )
