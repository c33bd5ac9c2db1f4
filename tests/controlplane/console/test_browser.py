"""The console in Chromium. The tests share one cluster, and each leaves it fit for the others."""

import base64
import json
import re
import signal

import yaml
from playwright.sync_api import expect

from tests.controlplane.console.conftest import MARKUP, READ_ONLY_TOKEN
from tests.support.control import allow, document
from tests.support.gateway import wait_until
from tests.support.wire import MODERN, Wire

MANY = 20_000
PAGES = [
    "overview",
    "backends",
    "backend?name=shop",
    "catalog",
    "tool?name=shop__createOrder",
    "search?q=order",
    "changes",
    "calls",
    "config",
    "edit?kind=backends&name=shop",
    "versions",
    "approvals",
]


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def test_signing_in_takes_a_token_lasts_for_the_tab_and_can_be_undone(visit, site):
    page = visit("catalog", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the admin token")
    page.get_by_label("Admin token or your key").fill(f" {site.admin_token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Catalog")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    assert site.admin_token not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert not page.context.cookies()


def test_the_first_page_names_a_broken_backend_its_cause_and_what_to_do(visit):
    page = visit("")
    problem = page.get_by_role("list", name="Problems").get_by_role("listitem").first
    expect(problem).to_contain_text(re.compile("broken.*refused.*Check that it is running", re.DOTALL))
    expect(page.locator("a.box").first).to_have_class("box bad")
    page.locator("a.box").first.click()
    expect(page.get_by_role("heading", name="broken")).to_be_visible()


def test_the_map_follows_traffic_and_leaves_the_focus_alone(visit, site):
    page = visit("")
    shop = page.locator("a.box", has_text="shop")
    shop.focus()
    site.agent().call("shop__listOrders")
    expect(shop).to_contain_text("p99")
    expect(shop).to_be_focused()


def test_a_silent_control_plane_is_shown_as_such(visit):
    page = visit("")
    expect(page.get_by_role("heading", name="Live map")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    page.goto("#/backend?name=shop")
    expect(page.locator("main")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("heading", name="On each worker")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_backends_words_stay_text_and_hidden_characters_show(visit):
    page = visit("backend?name=odd")
    expect(page.locator("main")).to_contain_text(MARKUP)
    for where in ("catalog?backend=odd", "tool?name=odd__quote", "search?q=quotes"):
        page.goto(f"#/{where}")
        expect(page).to_have_title(re.compile(f"{where.partition('?')[0]}|odd__quote", re.IGNORECASE))
        # The search index keeps a summary without its tags.
        shown = r"Quotes document\.title=1 " if where.startswith("search") else r"Quotes <img src=x.*"
        expect(page.locator("main")).to_contain_text(re.compile(shown + r"⟨U\+E0041⟩"))
        expect(page.locator("main img, main script")).to_have_count(0)


def test_search_shows_scores_and_chains_as_the_chosen_caller_gets_them(visit):
    page = visit("search?q=ship+an+order")
    best = page.locator(".hits > li").first
    expect(best.locator("strong")).to_have_text("shop__shipOrder")
    expect(best.locator(".score")).to_have_text(re.compile(r"\d\.\d{3}"))
    expect(best.get_by_role("list", name="Calling order")).to_contain_text("orderId")
    page.get_by_label("Search as").select_option("identity:bob")
    expect(best.locator("strong")).to_have_text("shop__listOrders")
    expect(page.locator(".hits")).not_to_contain_text("shipOrder")


def test_a_tool_shows_who_may_use_it_and_what_runs_before_it(visit):
    page = visit("tool?name=shop__shipOrder")
    verdicts = page.locator("tbody tr")
    expect(verdicts).to_have_text([re.compile(f"{who}.*allowed.*everything") for who in ("ann", "staff")])
    expect(page.locator(".tree").first).to_contain_text("orderId")
    page.get_by_label("Ask about").select_option("identity:bob")
    expect(verdicts).to_have_text([re.compile("identity:bob.*hidden")])
    page.get_by_label("Chain for").select_option("identity:bob")
    expect(page.get_by_text("identity:bob does not see this tool")).to_be_visible()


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


def test_a_decision_on_a_change_reaches_only_the_one_that_was_read(visit, site):
    for name in ("wiki", "desk"):
        getattr(site.servers, name).tools.append("メモ")
        site.ask("RefreshBackend", name=name)
    page = visit("changes", READ_ONLY_TOKEN)
    expect(page.locator(".diff .added", has_text="Runs メモ.")).to_have_count(2)
    expect(button(page, "Accept").first).to_be_disabled()
    page.goto("#/backend?name=desk")
    expect(page.locator("pre").first).to_contain_text("/mcp?[hidden]")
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


def test_a_backend_that_fails_is_a_problem_until_it_answers_again_if_only_with_404(visit, site):
    problem = visit("").locator(".problems li", has_text="notes")
    for status, calls in ((500, 4), (404, 5)):
        site.servers.moody.status, agent = status, site.agent()
        for _ in range(calls):
            agent.call("notes__list")
        expect(problem).to_have_text([re.compile("Problem.*calls failed.*HTTP 500")] if status == 500 else [])
    site.servers.moody.status = 200
    agent.call("shop__getOrder")
    expect(problem.page.locator(".tile", has_text="Failed")).to_contain_text("refused")


def test_pages_say_that_they_leave_out_the_tools_of_a_users_own_account(visit):
    page = visit("catalog?as=group:staff&filter=/notes")
    expect(page.locator("tbody a")).to_have_text(["notes__list", "notes__write"])
    expect(page.get_by_text("that mine lists for its user's own account")).to_be_visible()
    page.goto("#/tool?name=mine__echo")
    expect(page.get_by_role("alert")).to_contain_text("for each user's own account")


def test_a_frozen_worker_is_a_problem_on_both_control_planes_until_it_thaws(visit, site):
    problem = visit("").locator(".problems li", has_text="stopped reporting")
    [worker] = site.workers.values()
    worker.send(signal.SIGSTOP)
    try:
        expect(problem).to_have_count(1)
        for port in site.controls:
            told = site.run("status", env={"TOOLWAY_CONTROL": f"127.0.0.1:{port}"}).stdout
            assert "stopped reporting" in told and "Start `toolway worker`" not in told
    finally:
        worker.send(signal.SIGCONT)
    expect(problem).to_have_count(0)
    wait_until(lambda: site.members("worker"), "the worker")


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
    expect(page.get_by_role("alert")).to_contain_text("may have run")


def test_a_result_too_large_for_a_trial_shows_its_start(visit, site):
    site.servers.moody.padding = 1_200_000
    button(page := visit("tool?name=notes__list"), "Call").click()
    expect(page.locator("form pre")).to_contain_text("padding")
    site.servers.moody.padding = 0


def test_search_says_why_a_tool_ranks_low_or_is_not_found(visit):
    page = visit("search?q=ship+an+order&tool=shop__listOrders")
    expect(page.get_by_role("note")).to_contain_text(
        re.compile(r"is hit \d+ of.*Compared with shop__shipOrder")
    )
    page.goto("#/search?q=ship+an+order&tool=shop__shipOrder&as=identity:bob")
    expect(page.get_by_role("note")).to_contain_text("is hidden from identity:bob")
    page.locator(".hits a").first.click()
    expect(page.get_by_label("Call as")).to_have_value("identity:bob")


def test_an_approver_without_a_role_decides_on_a_phone_and_sees_their_own_tools(visit, site, page):
    arguments = {"note": MARKUP, "amount": 12345678901234567891}
    site.agent().call("desk__echo", arguments)
    page.set_viewport_size({"width": 390, "height": 800})
    visit("", "the-api-key-of-bob")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["My tools", "Approvals"])
    expect(page.locator("tbody")).to_contain_text("shop__listOrders")
    expect(page.locator("tbody")).not_to_contain_text("shipOrder")
    expect(page.locator("pre")).to_contain_text(site.url)
    page.get_by_role("link", name="Approvals").click()
    expect(page.locator("pre.whole")).to_contain_text(
        re.compile("12345678901234567891.*<img|<img.*12345678901234567891", re.DOTALL)
    )
    button(page, "Approve").click()
    expect(page.locator(".verdict")).to_have_text("Approved.")
    site.agent().call("desk__echo", arguments)
    assert site.servers.desk.runs["echo"] == 1


def test_the_history_shows_use_by_team_and_leads_to_the_calls(visit, site):
    site.agent().call("shop__listOrders")
    wait_until(lambda: site.ask("ListCalls", filter={"tool": "shop__listOrders"})["calls"], "the call")
    page = visit("calls?period=hour")
    expect(page.locator(".plot rect").first).to_be_visible()
    page.get_by_role("link", name="staff").click()
    expect(page.get_by_label("Caller")).to_have_value("group:staff")
    expect(page.locator("summary", has_text="shop__listOrders").first).to_be_visible()
    page.get_by_label("Tool", exact=True).fill("nothing*")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No call matches.")).to_be_visible()


def confirm(page, opener, told, label):
    button(page, opener).click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(told))
    button(page.get_by_role("dialog"), label).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_an_editor_mounts_a_backend_and_gives_and_takes_access_within_their_scope(visit, site):
    page = visit("edit?kind=backends", "the-api-key-of-pat")

    def field(name):
        return page.get_by_role("textbox", name=name, exact=True)

    field("name").fill("other")
    field("urls").fill("http://127.0.0.1:19")
    page.get_by_label("Upload").set_input_files(
        {"name": "a.json", "mimeType": "a/b", "buffer": document("pay", server="http://127.0.0.1:19")}
    )
    button(page, "Preview the change").click()
    expect(page.get_by_role("alert")).to_contain_text("scope")
    field("name").fill("pay-api")
    confirm(page, "Preview the change", "identity:ann.*gains 1 tool.*pay-api__pay", "Save")
    expect(page.locator("tbody a")).to_have_text(["pay-api"])
    page.locator("tbody a").click()
    page.get_by_label("Add a setting to Backend").select_option("timeout")
    button(page, "Add to Backend").click()
    field("timeout").fill("1m30s")
    confirm(page, "Preview the change", "updated backends/pay-api timeout", "Save")
    assert site.ask("GetBackend", name="pay-api")["timeout"] == "90s"

    page.get_by_role("link", name="Policies").click()
    page.get_by_role("link", name="Add to policies").click()
    for name, value in {"name": "pay-bob", "subjects": "identity:bob", "allow": "pay-api__*"}.items():
        field(name).fill(value)
    confirm(page, "Preview the change", "identity:bob.*gains 1 tool", "Save")
    page.get_by_role("link", name="pay-bob").click()
    confirm(page, "Delete…", "identity:bob.*loses 1 tool", "Delete")
    expect(page.get_by_text("There are none yet.")).to_be_visible()
    site.ask("DeleteBackend", name="pay-api")


def test_a_key_is_made_and_a_rollback_revokes_it(visit, site):
    page = visit("edit?kind=identities")
    page.get_by_role("textbox", name="name").fill("cy")
    page.get_by_role("textbox", name="groups").fill("staff")
    button(page, "Make a new key").click()
    key = page.get_by_role("textbox", name="api_key").input_value()
    confirm(page, "Preview the change", "identity:cy.*gains", "Save")
    assert site.ask("GetIdentity", name="cy")["groups"] == ["staff"]
    wait_until(
        lambda: Wire(next(iter(site.workers)), MODERN, key=key).start("tools/list").status == 200, "the key"
    )
    page.get_by_role("link", name="History").click()
    confirm(
        page,
        re.compile(f"Roll back to {site.ask('ListVersions')['versions'][1]['number']}…"),
        "deleted identities/cy",
        "Roll back",
    )
    expect(page.locator("tbody tr").first).to_contain_text("rollback to")
    assert "cy" not in [each["name"] for each in site.ask("ListIdentities")["identities"]]


def test_a_files_resource_gives_its_yaml_and_cannot_be_saved(visit):
    page = visit("edit?kind=policies&name=lists")
    page.get_by_role("textbox", name="allow").fill("shop__get*")
    button(page, "Preview the change").click()
    shown = page.get_by_role("dialog")
    expect(shown).to_contain_text(re.compile("identity:bob.*gains.*loses"))
    assert yaml.safe_load(shown.locator("pre").inner_text()) == {
        "policies": [allow("lists", "shop__get*", subject="identity:bob")]
    }
    expect(button(shown, "Save")).to_have_count(0)


def test_the_companys_provider_signs_in_renews_and_signs_out(visit_as, site):
    page = visit_as("versions", "olga")
    expect(page.get_by_role("heading", name="History of the config")).to_be_visible()
    assert page.url == f"{site.console}#/versions"
    first = page.evaluate("sessionStorage.expiry = 1, sessionStorage.refresh")
    wait_until(lambda: page.evaluate("sessionStorage.refresh") != first, "a renewal")
    page.get_by_role("link", name="My tools").click()
    expect(page.locator("main")).to_contain_text("jwt:corp/olga")
    expect(page.get_by_role("heading", name="Connected accounts")).to_be_visible()
    with page.expect_response("**/sign-out") as ended:
        button(page, "Sign out").click()
    assert ended.value.ok
    page.goto("signed-in?code=planted&state=planted")
    expect(page.get_by_role("alert")).to_contain_text("did not start that sign-in")


def test_every_page_fits_a_phone(visit, page):
    page.set_viewport_size({"width": 390, "height": 800})
    expect(visit("").get_by_role("heading", name="Overview")).to_be_visible()
    for where in PAGES:
        page.goto("#/nowhere")
        expect(page.get_by_role("heading", name="Not found")).to_be_visible()
        page.goto(f"#/{where}")
        expect(page.locator("main .card").first).to_be_visible()
        expect(page.locator("main [aria-busy=true]")).to_have_count(0)
        wider = "[document.documentElement, ...document.querySelectorAll('.scroll, nav')]"
        assert not page.evaluate(f"{wider}.some(each => each.scrollWidth > each.clientWidth)"), where


def test_the_colours_follow_the_system(visit):
    page = visit("")
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))
    assert brightness["dark"] < 50 and brightness["light"] > 200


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
    sizes = "performance.getEntriesByType('resource').reduce((sum, each) => sum + each.decodedBodySize, 0)"
    assert page.evaluate(sizes) < 700_000
    page.get_by_role("searchbox").fill("many__* op0")
    expect(place).to_have_text("1–50 of 10,000 tools")
    page.get_by_role("spinbutton", name="Page").fill("3")
    page.keyboard.press("Enter")
    expect(place).to_have_text("101–150 of 10,000 tools")
    page.locator("tbody a").first.click()
    page.go_back()
    expect(place).to_have_text("101–150 of 10,000 tools")
    site.apply(site.config)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("does not exist")
