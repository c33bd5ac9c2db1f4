"""Finding a tool in the catalog or by search, and trying a call."""

import base64
import json
import re

from playwright.sync_api import expect

from tests.controlplane.console.browser.steps import (
    alert,
    button,
    words,
)
from tests.support.control import document

MANY = 20_000


def test_search_shows_scores_and_chains_as_the_chosen_caller_gets_them(visit):
    page = visit("search?q=ship+an+order")
    best = page.locator(".hits > li").first
    expect(best.locator("strong")).to_have_text("shop__shipOrder")
    expect(best.locator(".score")).to_have_text(re.compile(r"\d\.\d{3}"))
    expect(best.get_by_role("list", name="Calling order")).to_contain_text("orderId")
    page.get_by_label("Search as").select_option("identity:bob")
    expect(best.locator("strong")).to_have_text("shop__listOrders")
    expect(page.locator(".hits")).not_to_contain_text("shipOrder")


def test_search_says_why_a_tool_ranks_low_or_is_not_found(visit):
    page = visit("search?q=ship+an+order&tool=shop__listOrders")
    expect(page.get_by_role("note")).to_contain_text(
        re.compile(r"is hit \d+ of.*Compared with shop__shipOrder")
    )
    page.get_by_label("Explain the rank of").fill("shop__shipOrdr")
    page.keyboard.press("Enter")
    expect(page.get_by_role("note")).to_contain_text("Did you mean")
    page.goto("#/search?q=parcel&tool=wiki__count")
    expect(page.get_by_role("note")).to_contain_text("wiki__count is not found by this query")
    page.goto("#/search?q=ship+an+order&tool=shop__shipOrder&as=identity:bob")
    expect(page.get_by_role("note")).to_contain_text("is hidden from identity:bob")
    page.locator(".hits a").first.click()
    expect(page.get_by_label("Call as")).to_have_value("identity:bob")


def test_a_search_of_several_steps_gives_what_the_agent_gets_and_lives_in_the_address(visit, site):
    page = visit("search?q=ship+an+order")
    page.get_by_text("More options").click()
    page.get_by_label("Further steps").fill("register a customer")
    page.keyboard.press("Tab")
    expect(page).to_have_url(words("steps=register"))
    page.reload()
    asked = {"queries": ["ship an order", "register a customer"]}
    hits = site.agent().call("search_tools", asked)["structuredContent"]["tools"]
    # Later hits may change places once the chains are derived.
    for place, hit in enumerate(hits[:2]):
        expect(page.locator(".hits strong").nth(place)).to_have_text(hit["name"])
    assert hits[1]["name"] == "shop__createCustomer"


def test_a_tool_shows_who_may_use_it_and_what_runs_before_it(visit):
    page = visit("tool?name=shop__shipOrder")
    verdicts = page.locator("tbody tr")
    expect(verdicts).to_have_text([re.compile(f"{who}.*allowed.*everything") for who in ("ann", "staff")])
    expect(page.locator(".tree").first).to_contain_text("orderId")
    page.get_by_label("Ask about").select_option("identity:bob")
    expect(verdicts).to_have_text([re.compile("identity:bob.*hidden")])
    page.get_by_label("Chain for").select_option("identity:bob")
    expect(page.get_by_text("identity:bob does not see this tool")).to_be_visible()
    page.reload()
    expect(verdicts).to_have_text([re.compile("identity:bob.*hidden")])
    expect(page.get_by_label("Chain for")).to_have_value("identity:bob")
    expect(page.get_by_label("Call as")).to_have_value("identity:ann")


def test_the_keyboard_alone_finds_a_tool_and_calls_it(visit):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {target}")

    page = visit("")
    expect(page.get_by_role("heading", name="Overview")).to_be_focused()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.insert_text("shop__getOrder")
    tab_to(page.locator(".hits strong a").first)
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("textbox", name="orderId"))
    page.keyboard.insert_text("ord_1001")
    page.keyboard.press("Control+Enter")
    expect(page.locator("form .outcome")).to_contain_text("ok as identity:ann · policy everything")
    expect(page.locator("form pre").first).to_contain_text('"id": "ord_1001"')


def test_a_destructive_call_waits_for_consent_and_numbers_keep_their_digits(visit, site):
    page = visit("tool?name=wiki__echo")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Arguments as JSON").fill('{"id": 12345678901234567891}')
    button(page, "Call").click()
    consent = page.get_by_label("I know that this may destroy data")
    expect(consent).to_be_focused()
    consent.check()
    button(page, "Call").click()
    expect(page.locator("form pre").first).to_contain_text('"id": 12345678901234567891')
    assert site.servers.wiki.runs["echo"] == 1
    expect(consent).not_to_be_checked()


def test_the_form_builds_nested_arguments_of_their_types(visit):
    page = visit("tool?name=shop__createOrder")
    page.get_by_label("customerId").fill('a "b"')
    page.get_by_label("quantity").fill("3")
    page.get_by_label("Edit as JSON").check()
    built = json.loads(page.get_by_label("Arguments as JSON").input_value())
    assert built == {"body": {"customerId": 'a "b"', "quantity": 3}}


def test_a_double_click_calls_once_even_if_the_answer_comes_between_its_clicks(visit):
    page, sent = visit("tool?name=notes__list"), []
    page.on("request", lambda each: each.url.endswith("TryCall") and sent.append(each))
    button(page, "Call").click()
    expect(page.locator("form .outcome")).to_contain_text("ok as identity:ann")
    page.get_by_label("Call as").select_option("group:staff")
    button(page, "Call").dispatch_event("click", {"detail": 2})
    page.get_by_label("Call as").select_option("identity:bob")
    button(page, "Call").click()
    expect(page.locator("form .outcome")).to_contain_text("as identity:bob")
    assert [each.post_data_json["subject"] for each in sent] == ["identity:ann", "identity:bob"]


def test_a_trial_sends_once_just_what_was_typed(visit, site):
    page, sent = visit("tool?name=notes__write"), []
    page.on("request", lambda each: each.url.endswith("TryCall") and sent.append(each.post_data_json))
    page.get_by_label(re.compile("^text")).fill("Steps:\n1. one")
    page.get_by_label(re.compile("^id")).fill("hello")
    page.get_by_label(re.compile("^file")).set_input_files(
        {"name": "a", "mimeType": "a/b", "buffer": b"\xff\0"}
    )
    page.get_by_role("link", name="notes", exact=True).click()
    expect(page.get_by_role("heading", name="On each worker")).to_be_visible()
    page.go_back()
    page.get_by_label("I know that this may destroy data").check()
    page.get_by_label(re.compile("^size")).press("Enter")
    expect(page.get_by_label("I know that this may destroy data")).to_be_checked()
    button(page, "Call").dblclick(delay=100)
    expect(page.locator("form .outcome")).to_contain_text("ok as identity:ann")
    typed = {"text": "Steps:\n1. one", "file": base64.b64encode(b"\xff\0").decode(), "id": "hello"}
    assert [json.loads(each["arguments"]) for each in sent] == [{"body": typed}]

    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Arguments as JSON").fill('{"body": {}}')
    page.get_by_label("Edit as JSON").click()
    button(page.get_by_role("dialog"), "Cancel").click()
    expect(page.get_by_label("Arguments as JSON")).to_have_value('{"body": {}}')
    page.route("**/TryCall", lambda route: route.abort())
    page.get_by_label("I know that this may destroy data").check()
    button(page, "Call").click()
    expect(alert(page)).to_contain_text("may have run")


def test_a_result_too_large_for_a_trial_shows_its_start(visit, site):
    site.servers.moody.padding = 1_200_000
    button(page := visit("tool?name=notes__list"), "Call").click()
    expect(page.locator("form pre")).to_contain_text("padding")
    site.servers.moody.padding = 0


def test_a_large_catalog_is_paged_and_filtered_without_being_loaded(visit, site):
    (site.folder / "many.json").write_bytes(document(*(f"op{number:05}" for number in range(MANY))))
    backends = [*site.config["backends"], {"name": "many", "openapi": "many.json"}]
    site.apply(site.config | {"backends": backends})
    page = visit("catalog?backend=many")
    place = page.locator(".pager span")
    expect(place).to_have_text("1–50 of 20,000 tools")
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.locator("tbody a").first).to_have_text("many__op00050")
    expect(page.get_by_role("button", name="Next")).to_be_focused()
    page.get_by_role("searchbox").fill("op1999")
    expect(place).to_have_text("1–10 of 10 tools")
    sizes = "performance.getEntriesByType('resource').map(each => each.decodedBodySize)"
    assert max(page.evaluate(sizes)) < 200_000
    page.get_by_role("searchbox").fill("many__* op0")
    expect(place).to_have_text("1–50 of 10,000 tools")
    page.get_by_role("spinbutton", name="Page").fill("3")
    page.keyboard.press("Enter")
    expect(place).to_have_text("101–150 of 10,000 tools")
    page.locator("tbody a").first.click()
    expect(page.get_by_role("heading", name="Try a call")).to_be_visible()
    page.go_back()
    expect(place).to_have_text("101–150 of 10,000 tools")
    site.apply(site.config)
    page.reload()
    expect(alert(page)).to_contain_text("does not exist")
