"""The answers of `<backend>__connect`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.base import NeedsConnection
from dataplane.credentials.connect.handover import Handover
from dataplane.credentials.connect.links import ACCOUNTS, Links
from dataplane.errors import BackendError, Refused
from toolway.identity import Caller


class _Arguments(msgspec.Struct):
    code: str | None = None
    disconnect: bool | None = None


async def run_tool(
    accounts: Accounts, links: Links, handover: Handover, caller: Caller, arguments: Mapping[str, Any]
) -> tuple[bool, str]:
    """Whether the caller is connected now, and what to tell them."""
    name, key = accounts.name, accounts.key_of(caller)
    try:
        asked = msgspec.convert(arguments, _Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise Refused(f"Nothing was changed, because the arguments are not valid: {error}.") from None
    if asked.disconnect:
        await accounts.disconnect(caller)
        return False, f"The user's {name} account is disconnected."
    if asked.code:
        if not await handover.confirm(key, asked.code):
            raise Refused(
                "That code is wrong, used or expired, or it came from another user's link. "
                "Call this without arguments for a new link."
            )
        return True, f"The user's {name} account is connected."
    try:
        account = await accounts.check(caller)
    except NeedsConnection as invitation:
        return False, str(invitation)
    except BackendError as error:
        return False, str(accounts.invite(caller, f"{error} The user can try to connect afresh.", ()))
    connected = f"The user's {name} account{account and f' ({account})'} is connected."
    if caller.sign_in:
        return True, f"{connected} They can change or disconnect it here:\n{links.base_url}{ACCOUNTS}"
    return True, (
        f"{connected} To use another, they can open this link and give you the code that they get there:\n"
        f"{links.new(name, caller)}"
    )
