"""Changing the config in the console. Each change is previewed, and a test checks what it then does."""

import re

import pytest
import yaml
from playwright.sync_api import expect

from tests.controlplane.console.browser.steps import (
    add_setting,
    alert,
    button,
    confirm,
    field,
    fill,
    held_back,
    key_of,
    released,
    save,
)
from tests.support.control import allow, document
from tests.support.gateway import free_port, wait_until


def test_an_editor_mounts_a_backend_and_gives_and_takes_access_within_their_scope(visit, site):
    page = visit("edit?kind=backends", key_of("pat"))
    fill(page, name="other", urls=f"http://127.0.0.1:{free_port()}")
    page.get_by_label("Upload").set_input_files(
        {"name": "a.json", "mimeType": "a/b", "buffer": document("pay")}
    )
    button(page, "Preview the change").click()
    expect(alert(page)).to_contain_text("scope")
    fill(page, name="pay-api")
    save(page, "identity:ann.*gains 1 tool.*pay-api__pay")
    expect(page.locator("tbody a")).to_have_text(["pay-api"])
    page.locator("tbody a").click()
    add_setting(page, "Backend", "timeout")
    expect(field(page, "timeout")).to_be_focused()
    page.keyboard.insert_text("1m30s")
    save(page, "updated backends/pay-api timeout")
    assert site.ask("GetBackend", name="pay-api")["timeout"] == "90s"

    page.get_by_role("link", name="Policies").click()
    page.get_by_role("link", name="New policy").click()
    fill(page, name="pay-pat", subjects="identity:pat", allow="pay-api__*")
    save(page, "identity:pat.*gains 1 tool")
    page.goto("#/search?q=pay")
    expect(page.get_by_label("Backend")).to_have_value("pay-api")
    page.goto("#/tool?name=pay-api__pay")
    expect(page.get_by_label("Call as").locator("option")).to_have_text(
        ["the holder of a key…", "identity:pat"]
    )
    page.goto("#/edit?kind=policies&name=pay-pat")
    confirm(page, "Delete…", "identity:pat.*loses 1 tool", "Delete")
    expect(page.get_by_text("There are none in your scope.")).to_be_visible()
    page.goto("#/edit?kind=backends&name=pay-api")
    confirm(page, "Delete…", "identity:ann.*loses 1 tool", "Delete")
    expect(page.get_by_text("Deleted pay-api.")).to_be_visible()


def test_a_key_is_made_rotated_and_revoked_and_a_rollback_asks_before_it_revives_one(visit, site):
    page = visit("edit?kind=identities")
    fill(page, name="cy", groups="staff")
    button(page, "Make a new key").click()
    old = field(page, "api_key").input_value()
    save(page, r"identity:cy gains 1 key.*gains \d+ tools")
    wait_until(lambda: site.accepts(old), "the first key")

    page.get_by_role("link", name="cy", exact=True).click()
    add_setting(page, "Identity", "api_keys")
    button(page.get_by_role("group", name="api_keys"), "Make a new key").click()
    new = field(page, "key").input_value()
    save(page, "identity:cy gains 1 key")
    wait_until(lambda: site.accepts(new), "the second key")
    assert site.accepts(old)
    both = site.ask("ListVersions")["versions"][0]["number"]

    page.get_by_role("link", name="cy", exact=True).click()
    button(page, "Remove api_key").click()
    save(page, "identity:cy loses 1 key")
    wait_until(lambda: not site.accepts(old), "the revocation")
    assert site.accepts(new)

    page.get_by_role("link", name="History").click()
    button(page, f"Roll back to {both}…").click()
    button(page, "Roll back").click()
    expect(alert(page)).to_contain_text("Tick the box")
    page.get_by_label("Bring back what was revoked").check()
    button(page, "Roll back").click()
    expect(page.locator("tbody tr").first).to_contain_text(f"rollback to {both}")
    wait_until(lambda: site.accepts(old), "the rollback")
    site.ask("DeleteIdentity", name="cy")


@pytest.mark.parametrize(
    ("kind", "settings", "reply"),
    [
        ("approvals", {"by": "identity:bob"}, "approval"),
        ("guards", {"inspect": "results", "find": "email"}, r"\[.*email"),
        ("limits", {"rate": "1/day"}, "limit"),
    ],
)
def test_a_rule_shows_whose_calls_it_reaches_and_then_holds_for_them(visit, site, kind, settings, reply):
    page = visit(f"edit?kind={kind}")
    fill(page, name="new", tools="wiki__echo", **settings)
    save(page, f"identity:ann, group:staff under {kind}/new.*now applies to 1 tool.*wiki__echo")
    agent = site.agent()
    wait_until(
        lambda: re.search(reply, agent.call("wiki__echo", {"to": "a@example.com"})["content"][0]["text"]),
        "the rule",
    )
    page.get_by_role("link", name="new", exact=True).click()
    confirm(page, "Delete…", "no longer applies to 1 tool", "Delete")


def test_every_other_kind_is_made_in_its_own_form_and_reads_back_unchanged(visit):
    page = visit("")
    for kind, settings, told in (
        ("toolsets", {"tools": "shop__get*"}, "created toolsets/new"),
        ("rewrite_rules", {"pattern": "parcel", "words": "order"}, "created rewrite_rules/new"),
        ("prerequisites", {"tool": "wiki__echo", "requires": "wiki__count"}, "created prerequisites/new"),
        ("admins", {"subjects": "identity:bob"}, "identity:bob gains a role viewer of everything"),
        ("issuers", {"url": "https://127.0.0.1:9"}, "created issuers/new"),
    ):
        page.goto(f"#/edit?kind={kind}")
        fill(page, name="new", **settings)
        save(page, told)
        page.get_by_role("link", name="new", exact=True).click()
        confirm(page, "Preview the change", "Nothing would change.", "Close")
        expect(button(page, "Preview the change")).to_be_focused()
        confirm(page, "Delete…", f"deleted {kind}/new", "Delete")


def test_a_save_is_refused_if_someone_else_changed_the_resource_meanwhile(visit, site):
    policy = allow("raced", "wiki__echo", subject="identity:bob")
    site.ask("CreatePolicy", policy=policy)
    page = visit("edit?kind=policies&name=raced")
    fill(page, allow="wiki__*")
    button(page, "Preview the change").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("wiki__count")
    site.ask("UpdatePolicy", policy=policy | {"subjects": ["identity:pat"]})
    button(page, "Save").click()
    expect(alert(page)).to_contain_text("was changed after it was read")
    assert site.ask("GetPolicy", name="raced")["allow"] == ["wiki__echo"]
    site.ask("DeletePolicy", name="raced")


def test_each_line_of_a_pasted_list_is_an_item_but_a_commands_argument_keeps_its_lines(visit):
    def previewed():
        with page.expect_request("**/Apply") as sent:
            button(page, "Preview the change").click()
        return sent.value.post_data_json["resources"]

    page = visit("edit?kind=policies")
    fill(page, name="pasted", subjects="identity:bob", deny="wiki__*\n\n desk__* \n")
    assert previewed()["policies"][0]["deny"] == ["wiki__*", "desk__*"]
    page.goto("#/edit?kind=backends")
    add_setting(page, "Backend", "command")
    fill(page, name="script", command="one\n two")
    assert previewed()["backends"][0]["command"] == ["one\n two"]


def test_a_preview_opens_on_no_other_page_than_its_own(visit):
    page = visit("edit?kind=policies&name=lists")
    preview = held_back(page, "Apply", button(page, "Preview the change").click)
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="Live map")).to_be_visible()
    released(page, preview)
    assert page.get_by_role("dialog").count() == 0


def test_a_planner_previews_and_an_editor_saves_nothing_that_is_an_owners(visit, site):
    bob = {"name": "bob", "subjects": ["identity:bob"]}
    site.ask("CreateAdminRole", admin=bob | {"role": "planner"})
    page = visit("edit?kind=backends&name=desk", key_of("bob"))
    expect(page.get_by_text("Only its editors see what [hidden] stands for.")).to_be_visible()
    site.ask("UpdateAdminRole", admin=bob | {"role": "editor"})
    expect(page.locator(".bar")).to_contain_text("editor")
    page.goto("#/edit?kind=admins&name=bob")
    button(page, "Delete…").click()
    expect(button(page.get_by_role("dialog"), "Delete")).to_be_disabled()
    site.ask("DeleteAdminRole", name="bob")


def test_a_files_resource_gives_its_yaml_and_cannot_be_saved(visit):
    page = visit("edit?kind=policies&name=lists")
    confirm(page, "Preview the change", "Nothing would change.", "Close")
    fill(page, allow="shop__get*")
    button(page, "Preview the change").click()
    shown = page.get_by_role("dialog")
    expect(shown).to_contain_text(re.compile("identity:bob.*gains.*loses"))
    assert yaml.safe_load(shown.locator("pre").inner_text()) == {
        "policies": [allow("lists", "shop__get*", subject="identity:bob")]
    }
    expect(button(shown, "Save")).to_have_count(0)
