"""The console in Chromium, against `toolway up`."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.control import allow, document, identity
from tests.support.gateway import PATIENCE, Gateway, free_port
from tests.support.needs import program
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire
from toolway_cli import demo

READ_ONLY_TOKEN = "a-token-that-only-reads"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
MANY = 20_000


@pytest.fixture(scope="module")
def gateway():
    with demo.backends() as file, Scripted(tools=["echo", "count"]) as wiki:
        shop = json.loads(file.read_text())["backends"][0]
        config = {
            "backends": [
                shop,
                {"name": "wiki", "urls": [wiki.url], "changes": "review"},
                {"name": "broken", "urls": [f"http://127.0.0.1:{free_port()}/mcp"]},
                {"name": "odd", "openapi": "odd.json", "description": MARKUP},
            ],
            "identities": [identity("ann", groups=["staff"]), identity("bob")],
            "policies": [
                allow("everything", subject="group:staff"),
                allow("lists", "shop__list*", subject="identity:bob"),
            ],
        }
        gateway = Gateway(config, {"TOOLWAY_READ_ONLY_TOKEN": READ_ONLY_TOKEN})
        (gateway.folder / "odd.json").write_bytes(document("quote", summary=f"Quotes {MARKUP} \U000e0041"))
        with gateway:
            gateway.wiki, gateway.config = wiki, config
            gateway.console = f"http://127.0.0.1:{gateway.port + 3}/"
            yield gateway


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 500)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, gateway):
    """Fails its test on a script's error, a breach of the content policy, or a request to another host."""
    faults = []
    with browser.new_context(base_url=gateway.console, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE * 500)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(gateway.console) or faults.append(sent.url))
        yield page
    assert not faults


@pytest.fixture
def visit(page, gateway):
    def sign_in(where, token=gateway.admin_token):
        page.goto(f"#/{where}")
        page.get_by_label("Admin or read-only token").fill(token)
        page.keyboard.press("Enter")
        return page

    return sign_in


def test_signing_in_takes_a_token_lasts_for_the_tab_and_can_be_undone(visit, gateway):
    page = visit("catalog", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the admin token")
    page.get_by_label("Admin or read-only token").fill(f" {gateway.admin_token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Catalog")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    assert gateway.admin_token not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert not page.context.cookies()


def test_the_first_page_names_a_broken_backend_its_cause_and_what_to_do(visit):
    page = visit("")
    problem = page.get_by_role("list", name="Problems").get_by_role("listitem").first
    expect(problem).to_contain_text(re.compile("broken.*refused.*Check that it is running", re.DOTALL))
    expect(page.locator("a.box").first).to_have_class("box bad")
    page.locator("a.box").first.click()
    expect(page.get_by_role("heading", name="broken")).to_be_visible()


def test_the_map_follows_traffic_and_leaves_the_focus_alone(visit, gateway):
    page = visit("")
    shop = page.locator("a.box", has_text="shop")
    shop.focus()
    Wire(gateway.port, key="the-api-key-of-ann").call("shop__listOrders")
    expect(shop).to_contain_text("p99")
    expect(shop).to_be_focused()


def test_a_silent_control_plane_is_shown_as_such(visit):
    page = visit("")
    expect(page.get_by_role("heading", name="Live map")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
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
    expect(verdicts).to_have_text([re.compile("identity:ann.*allowed.*everything")])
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
    page.keyboard.press("Enter")
    expect(page.locator("form .outcome")).to_contain_text("ok as identity:ann · policy everything")
    expect(page.locator("form pre").first).to_contain_text('"id": "ord_1001"')


def test_a_destructive_call_waits_for_consent_and_numbers_keep_their_digits(visit, gateway):
    page = visit("tool?name=wiki__echo")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Arguments as JSON").fill('{"id": 12345678901234567891}')
    page.get_by_role("button", name="Call").click()
    consent = page.get_by_label("I know that this may destroy data")
    expect(consent).to_be_focused()
    consent.check()
    page.get_by_role("button", name="Call").click()
    expect(page.locator("form pre").first).to_contain_text('"id": 12345678901234567891')
    assert gateway.wiki.runs["echo"] == 1


def test_the_form_builds_nested_arguments_of_their_types(visit):
    page = visit("tool?name=shop__createOrder")
    page.get_by_label("customerId").fill('a "b"')
    page.get_by_label("quantity").fill("3")
    page.get_by_label("Edit as JSON").check()
    built = json.loads(page.get_by_label("Arguments as JSON").input_value())
    assert built == {"body": {"customerId": 'a "b"', "quantity": 3}}


def test_a_change_is_read_by_anyone_and_accepted_by_an_admin_alone(visit, gateway):
    gateway.wiki.tools.append("sleep")
    page = visit("backend?name=wiki")
    page.get_by_role("button", name="Refresh its tools").click()
    expect(page.get_by_role("navigation").get_by_role("link", name="Changes 1")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()

    visit("changes", READ_ONLY_TOKEN)
    expect(page.locator(".diff .added", has_text="Runs sleep.")).to_be_visible()
    expect(page.get_by_role("button", name="Accept")).to_be_disabled()
    page.goto("#/tool?name=wiki__echo")
    expect(page.get_by_role("button", name="Call")).to_be_disabled()
    page.get_by_role("button", name="Sign out").click()

    visit("changes").get_by_role("button", name="Accept").click()
    expect(page.get_by_text("Nothing waits for review")).to_be_visible()
    page.goto("#/catalog?backend=wiki")
    expect(page.get_by_role("link", name="wiki__sleep")).to_be_visible()


def test_the_colours_follow_the_system(visit):
    page = visit("")
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))
    assert brightness["dark"] < 50 and brightness["light"] > 200


def test_a_large_catalog_is_paged_and_filtered_without_being_loaded(visit, gateway):
    (gateway.folder / "many.json").write_bytes(document(*(f"op{number:05}" for number in range(MANY))))
    backends = [*gateway.config["backends"], {"name": "many", "openapi": "many.json"}]
    gateway.apply(gateway.config | {"backends": backends})
    page = visit("catalog?backend=many")
    place = page.locator(".pager span")
    expect(place).to_have_text("1–50 of 20,000 tools")
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.locator("tbody a").first).to_have_text("many__op00050")
    expect(page.get_by_role("button", name="Next")).to_be_focused()
    page.get_by_role("searchbox").fill("op1999")
    expect(place).to_have_text("1–10 of 10 tools")
    sizes = "performance.getEntriesByType('resource').reduce((sum, each) => sum + each.decodedBodySize, 0)"
    assert page.evaluate(sizes) < 500_000
    page.locator("tbody a").first.click()
    page.go_back()
    expect(place).to_have_text("1–10 of 10 tools")
