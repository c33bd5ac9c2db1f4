"""What a user sees when a link is reloaded, reused or refused, or their secret is wrong."""

import html
import re

import pytest

from dataplane.credentials import NeedsConnection
from tests.dataplane.credentials.world import ADA, eventually

pytestmark = pytest.mark.anyio


async def test_a_link_works_once_and_a_second_pass_cancels_nothing(world):
    link = await world.link(ADA)
    adas, bobs = await world.callback(link, "ada"), await world.callback(link, "bob")
    code = await world.code(adas)

    async def refused():
        pages = [await world.visit(url) for url in (link, bobs)]
        return [(status, "already used" in page) for status, page in pages] == [(410, True)] * 2

    assert await refused()
    await world.tool(ADA, code=code)
    assert (await world.token(ADA)).startswith("ada")
    await world.tool(ADA, disconnect=True)
    await world.connect(ADA)
    assert await refused()
    assert len(world.authority.grants("authorization_code")) == 2


async def test_a_reload_shows_the_same_code_and_then_that_the_account_is_connected(world):
    callback = await world.callback(await world.link(ADA), "ada")
    code = await world.code(callback)
    assert await world.code(callback) == code
    # Whoever began the sign-in knows its state, but not the authorization code of the one who finished it.
    assert (await world.visit(re.sub("code=[^&]*", "code=x", callback)))[0] == 410
    await world.tool(ADA, code=code)
    status, page = await world.visit(callback)
    assert (status, "is connected" in page, code in page) == (200, True, False)
    assert len(world.authority.requests) == 1


async def test_the_form_for_a_secret_works_once_and_can_be_sent_again(world):
    await world.mount({"user_secret": {}})
    link = await world.link(ADA)
    assert await world.code(link, {"secret": "hers"}) == await world.code(link, {"secret": "hers"})
    assert [(await world.visit(link, form))[0] for form in (None, {"secret": "his"})] == [410, 410]


async def test_a_refusal_or_an_outage_is_told_in_plain_words_with_a_way_to_try_again(world):
    callback = await world.callback(await world.link(ADA), "ada")
    _, page = await world.visit(re.sub("code=[^&]*", "error=access_denied&error_description=<No>", callback))
    assert ("was not allowed" in page, "&lt;No&gt;" in page, "access_denied" in page) == (True, True, False)
    world.authority.down = True
    status, page = await world.visit(callback)
    assert (status, "does not answer" in page) == (502, True)
    world.authority.down = False
    again = html.unescape(re.search('href="(.*?)">Try again', page)[1])
    assert (await world.tool(ADA, code=await world.code(await world.callback(again, "ada"))))[0]


async def test_a_rejected_secret_is_called_so_on_every_worker_until_the_backend_accepts_it(world):
    await world.mount({"user_secret": {}})
    await world.tool(ADA, code=await world.code(await world.link(ADA), {"secret": "mistyped"}))
    assert world.source(1).rejected(ADA, await world.source(1).authorization(ADA))
    with pytest.raises(NeedsConnection, match="mail rejected the user's secret"):
        await world.token(ADA, 1)
    is_connected, text = await world.tool(ADA)
    assert (is_connected, "rejected" in text, "/connect/" in text) == (False, True, True)
    (await world.source(1).authorization(ADA)).on_reply(ADA, 200, {})

    async def is_connected_again():
        return (await world.tool(ADA))[0]

    await eventually(is_connected_again)
