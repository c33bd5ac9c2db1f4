"""The answers of `<backend>__connect`."""

from collections.abc import Mapping
from typing import Any

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.base import NeedsConnection
from dataplane.credentials.connect.handover import Handover
from dataplane.credentials.connect.links import ACCOUNTS, Links
from dataplane.errors import BackendError, Refused
from toolway.identity import Caller


async def run_tool(
    accounts: Accounts, links: Links, handover: Handover, caller: Caller, arguments: Mapping[str, Any]
) -> tuple[bool, str]:
    """Whether the caller is connected now, and what to tell them."""
    name, key = accounts.name, accounts.key_of(caller)
    if arguments.get("disconnect") is True:
        await accounts.disconnect(caller)
        return False, f"The user's {name} account is disconnected."
    if code := arguments.get("code"):
        if not await handover.confirm(key, str(code)):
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
