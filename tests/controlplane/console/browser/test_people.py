"""What people decide in the console, and what a user without a role finds there."""

import json

from playwright.sync_api import expect

from tests.controlplane.console.browser.steps import (
    MARKUP,
    PHONE,
    READ_ONLY_TOKEN,
    alert,
    button,
    confirm,
    fits_the_screen,
    key_of,
    words,
)


def test_a_decision_on_a_change_reaches_only_the_one_that_was_read(visit, site):
    for name in ("wiki", "desk"):
        getattr(site.servers, name).tools.append("メモ")
        site.ask("RefreshBackend", name=name)
    page = visit("changes", READ_ONLY_TOKEN)
    expect(page.locator(".diff .added", has_text="Runs メモ.")).to_have_count(2)
    expect(button(page, "Accept").first).to_be_disabled()
    button(page, "Sign out").click()

    cards = visit("changes").locator(".change")
    expect(cards).to_have_count(2)
    place = button(cards.nth(1), "Accept").bounding_box()
    button(cards.first, "Reject").press("Enter")
    expect(cards.first).to_contain_text("Rejected.")
    expect(button(cards.first, "Reject")).to_be_focused()
    site.servers.wiki.tools.append("sleep")
    site.ask("RefreshBackend", name="wiki")
    expect(cards.nth(2)).to_contain_text("Runs sleep.")
    assert button(cards.nth(1), "Accept").bounding_box() == place
    button(cards.nth(1), "Accept").click(force=True)
    expect(cards.nth(1)).to_contain_text("no longer waits")
    assert site.ask("ListTools", backend="wiki")["totalSize"] == 2
    button(cards.nth(2), "Accept").dblclick()
    expect(cards.nth(2)).to_contain_text("Accepted.")
    assert [site.ask("ListTools", backend=name)["totalSize"] for name in ("wiki", "desk")] == [4, 1]


def test_a_long_change_is_accepted_only_once_every_definition_was_opened(visit, site):
    site.servers.wiki.tools += [f"tool{number}" for number in range(31)]
    site.ask("RefreshBackend", name="wiki")
    page = visit("changes?backend=wiki")
    button(page, "Accept").click()
    expect(alert(page)).to_contain_text("Open every definition first.")
    button(page, "Open all").click()
    expect(page.locator(".diff", has_text="Runs tool30.")).to_be_visible()
    button(page, "Accept").click()
    expect(page.locator(".verdict")).to_contain_text("Accepted.")


def test_an_approver_without_a_role_decides_on_a_phone(visit, site, page):
    approved, denied = {"note": MARKUP, "amount": 12345678901234567891}, {"note": "the other"}
    agent = site.agent()
    agent.call("desk__echo", approved)
    page.set_viewport_size(PHONE)
    cards = visit("approvals", key_of("bob")).locator("main .card")
    expect(cards.locator("pre")).to_contain_text(words("12345678901234567891.*<img"))
    agent.call("desk__echo", denied)
    expect(cards).to_have_count(2)
    assert fits_the_screen(page)
    button(cards.first, "Approve").dblclick()
    expect(cards.locator(".verdict")).to_have_text(["Approved.", ""])
    cards.last.get_by_label("A reason").fill("Not today.")
    button(cards.last, "Deny").click()
    expect(cards.locator(".verdict")).to_have_text(["Approved.", "Denied."])
    assert "Not today." in agent.call("desk__echo", denied)["content"][0]["text"]
    agent.call("desk__echo", approved)
    assert site.servers.desk.runs["echo"] == 1


def test_a_user_without_a_role_gets_their_own_tools_and_client_config_and_no_more(visit, site, page):
    page.set_viewport_size(PHONE)
    visit("", key_of("bob"))
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["My tools", "Approvals"])
    expect(page.locator("tbody")).to_contain_text("shop__listOrders")
    expect(page.locator("tbody")).not_to_contain_text("shipOrder")
    assert json.loads(page.locator("pre").inner_text())["mcpServers"]["toolway"]["url"] == site.url
    assert fits_the_screen(page)
    page.goto("#/config")
    expect(page.locator("main")).to_contain_text("This page takes a role")


def connect(page, secret, part):
    """Gives the text of one part of the last page, after a reload."""
    button(page, "Connect…").click()
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open the page for mine").click()
    with opened.value as tab:
        tab.locator("[name=secret]").fill(secret)
        tab.locator("[name=secret]").press("Enter")
        expect(tab.locator("[name=secret]")).to_have_count(0)
        tab.locator(part).wait_for()
        tab.reload()
        return tab.locator(part).inner_text()


def test_a_user_connects_an_account_and_only_they_and_an_owner_see_its_personal_tools(visit):
    page = visit("account?filter=notebook", key_of("ann"))
    code = connect(page, "ann", "#code")
    page.get_by_label("The code").fill("mistyped")
    button(page, "Done").click()
    expect(alert(page)).to_be_visible()
    page.get_by_label("The code").fill(code)
    button(page, "Done").click()
    expect(page.get_by_role("row", name="mine__read_ann")).to_contain_text("personal")
    expect(button(page, "Disconnect…")).to_be_visible()
    button(page, "Sign out").click()

    visit("catalog?as=identity:ann&backend=mine", READ_ONLY_TOKEN)
    expect(page.get_by_text("that mine lists for its user's own account")).to_be_visible()
    expect(page.locator("tbody a")).to_have_text(["mine__connect"])
    page.goto("#/tool?name=mine__read_ann&as=identity:ann")
    expect(alert(page)).to_contain_text("for each user's own account")
    button(page, "Sign out").click()

    visit("search?q=read+a+notebook&as=identity:ann")
    page.get_by_role("link", name="mine__read_ann").click()
    expect(page.locator("tbody tr")).to_have_text([words("identity:ann.*allowed")])
    expect(page.get_by_text("Nothing has to run before it.")).to_be_visible()
    button(page, "Sign out").click()

    visit("account?filter=notebook", key_of("ann"))
    confirm(page, "Disconnect…", "forgets your credential", "Disconnect")
    expect(page.get_by_text("Not connected")).to_be_visible()
    expect(page.get_by_text("No tool matches.")).to_be_visible()


def test_a_user_who_signed_in_at_the_company_connects_without_a_code(visit_as):
    page = visit_as("account", "sam")
    expect(page.locator("pre")).not_to_contain_text("YOUR_KEY")
    assert "Connected" in connect(page, "sam", "h1")
    button(page, "Done").click()
    expect(page.get_by_role("row", name="mine__read_sam")).to_be_visible()
