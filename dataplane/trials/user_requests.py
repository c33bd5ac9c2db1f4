"""Answers what a control plane asks on behalf of one user: their personal tools, and their accounts."""

import asyncio

from dataplane.builtins.search.tool import searched_personal_tools
from dataplane.credentials.connect.own_accounts import OwnAccounts
from dataplane.routing.config import Config
from dataplane.routing.user_catalogs import load_user_catalogs
from dataplane.routing.view import Endpoint, View
from toolway.catalog import Catalog, encode_catalog
from toolway.errors import UserError
from toolway.identity import Caller
from toolway.v1.trial_pb2 import UserAction, UserReply, UserRequest


async def reply_to(asked: UserRequest, user: Caller, config: Config, accounts: OwnAccounts) -> UserReply:
    if asked.action in (UserAction.USER_ACTION_LIST_TOOLS, UserAction.USER_ACTION_SEARCHED_TOOLS):
        return await _tools(asked, user, config)
    reply = UserReply(backends=[name for name in asked.backends if name in config.mounts])
    for backend in asked.backends if asked.action != UserAction.USER_ACTION_LIST_ACCOUNTS else ():
        if asked.action == UserAction.USER_ACTION_DISCONNECT:
            await accounts.disconnect(user, backend)
        elif not asked.code:
            reply.url, reply.needs_code = accounts.link(user, backend), not user.sign_in
            continue
        elif not await accounts.confirm(user, backend, asked.code):
            raise UserError("That code is wrong, used or expired, or it came from another user's link.")
        if mount := config.mounts.get(backend):
            mount.user_catalogs.pop(user.subject, None)
    reply.accounts.extend(await accounts.listed(user, asked.backends))
    return reply


async def _tools(asked: UserRequest, user: Caller, config: Config) -> UserReply:
    """The catalogs are loaded and kept as for the user's agent, so both get the same."""
    views = [View(config, user, Endpoint(name)) for name in asked.backends if name in config.mounts]
    await asyncio.gather(*map(load_user_catalogs, views))
    reply, searched = UserReply(), []
    for view in views:
        own = next(iter(view.personal()), None)
        if own and own.loading and not own.catalog.tools:
            continue
        reply.backends.append(view.endpoint.name)
        searched += view.personal_tools()
        if own and asked.action == UserAction.USER_ACTION_LIST_TOOLS:
            reply.catalogs[view.endpoint.name] = encode_catalog(Catalog(tools=own.catalog.tools))
    if asked.action == UserAction.USER_ACTION_SEARCHED_TOOLS:
        if asked.toolset:
            searched = [tool for tool in searched if config.access.in_toolset(asked.toolset, tool)]
        reply.searched.extend(searched_personal_tools(searched, asked.phrases))
    return reply
