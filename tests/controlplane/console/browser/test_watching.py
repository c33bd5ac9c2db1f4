"""Signing in, the frame around the pages, and whether the console tells the truth about health."""

import re
import signal

import pytest
from playwright.sync_api import Error, expect

from tests.controlplane.console.browser.steps import (
    MARKUP,
    PHONE,
    READ_ONLY_TOKEN,
    alert,
    button,
    field,
    fits_the_screen,
    held_back,
    key_of,
    released,
)
from tests.support.gateway import wait_until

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
    "config?kind=policies",
    "edit?kind=backends&name=shop",
    "versions",
    "approvals",
]


def test_signing_in_takes_a_token_lasts_for_the_tab_and_can_be_undone(visit, site):
    page = visit("catalog", "wrong")
    expect(alert(page)).to_contain_text("not the admin token")
    page.get_by_label("Admin token or your key").fill(f" {site.admin_token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Catalog")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    assert site.admin_token not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert not page.context.cookies()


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
    expect(alert(page)).to_contain_text("did not start that sign-in")


def test_a_late_answer_to_a_former_user_is_not_shown_to_the_next(visit):
    page = visit("")
    poll = held_back(page, "GetOverview")
    button(page, "Sign out").click()
    visit("", key_of("bob"))
    page.route("**/GetProfile", lambda route: None)
    released(page, poll)
    assert page.get_by_role("navigation").get_by_role("link").all_inner_texts() == ["My tools", "Approvals"]


def test_a_team_sees_its_own_part_and_no_figure_that_was_withheld(visit):
    page = visit("", key_of("pat"))
    expect(page.locator(".bar")).to_contain_text("Healthy")
    expect(page.get_by_role("row", name="worker")).to_contain_text("127.0.0.1:")
    expect(page.locator("main")).not_to_contain_text(re.compile("session|shop", re.IGNORECASE))
    page.get_by_role("link", name="Config").click()
    expect(page.get_by_text("There are none in your scope.")).to_be_visible()
    expect(page.get_by_role("link", name="Identities")).to_have_count(0)


def test_the_first_page_names_a_broken_backend_its_cause_and_what_to_do(visit):
    page = visit("")
    problem = page.get_by_role("list", name="Problems").get_by_role("listitem").filter(has_text="broken")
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
    place = page.get_by_role("heading", name="Overview").bounding_box()
    page.context.set_offline(True)
    expect(page.locator(".banner")).to_contain_text("does not answer")
    assert page.get_by_role("heading", name="Overview").bounding_box() == place
    page.get_by_role("heading", name="Members").scroll_into_view_if_needed()
    expect(page.locator(".banner")).to_be_in_viewport()
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    page.goto("#/backend?name=shop")
    expect(page.locator("main")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("heading", name="Config")).to_be_visible()
    expect(page.locator(".banner")).to_have_count(0)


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


def test_a_backends_page_follows_its_config_and_shows_a_viewer_no_token_and_no_way_to_change_it(visit, site):
    site.ask(
        "CreateBackend", backend={"name": "extra", "urls": [f"{site.servers.desk.url}?api_key=in-the-url"]}
    )
    page = visit("backend?name=extra", READ_ONLY_TOKEN)
    expect(page.locator("pre")).to_contain_text("[hidden]")
    expect(page.locator("main")).not_to_contain_text("in-the-url")
    expect(button(page, "Refresh its tools")).to_be_disabled()
    site.ask("UpdateBackend", backend={"name": "extra", "urls": [site.servers.wiki.url]})
    expect(page.locator("pre")).to_contain_text(site.servers.wiki.url)
    site.ask("DeleteBackend", name="extra")
    expect(alert(page)).to_contain_text("does not exist")
    page.goto("#/edit?kind=policies&name=lists")
    expect(field(page, "allow")).to_be_disabled()
    page.goto("#/tool?name=shop__listOrders")
    expect(button(page, "Call")).to_be_disabled()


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


def test_the_browser_refuses_to_parse_any_string_as_markup(browser, site):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(site.console)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)


def test_every_page_fits_a_phone(visit, page):
    page.set_viewport_size(PHONE)
    page.goto("")
    expect(button(page, "Continue with your company account")).to_be_visible()
    assert fits_the_screen(page)
    visit("")
    for where in PAGES:
        page.goto("#/nowhere")
        expect(page.get_by_role("heading", name="Not found")).to_be_focused()
        page.goto(f"#/{where}")
        expect(page.locator("main .card").first).to_be_visible()
        assert fits_the_screen(page), where


def test_the_colours_follow_the_system(visit):
    page = visit("")
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))
    assert brightness["dark"] < 50 and brightness["light"] > 200


def test_among_a_thousand_backends_the_one_in_trouble_comes_first(visit, site):
    more = [{"name": f"api-{number:03}", "openapi": "odd.json"} for number in range(993)]
    site.apply(site.config | {"backends": [*site.config["backends"], *more]})
    page = visit("")
    expect(page.locator(".map")).to_contain_text("8 of 1,000")
    expect(page.locator("a.box").first).to_contain_text("broken")
    page.locator(".map").get_by_role("link", name="Backends").click()
    expect(page.locator("tbody tr").first).to_contain_text("broken")
    button(page, "Next").click()
    page.reload()
    expect(page.locator(".pager span")).to_have_text("51–100 of 1,000 backends")
    page.get_by_role("searchbox").fill("api-99")
    expect(page.locator("tbody strong")).to_have_text(["api-990", "api-991", "api-992"])
    site.apply(site.config)


def test_a_frozen_worker_is_a_problem_on_both_control_planes_until_it_thaws(visit, site):
    def is_told_at(port):
        told = site.run("status", env={"TOOLWAY_CONTROL": f"127.0.0.1:{port}"}).stdout
        return "stopped reporting" in told and "Start `toolway worker`" not in told

    problem = visit("").locator(".problems li", has_text="stopped reporting")
    [worker] = site.workers.values()
    worker.send(signal.SIGSTOP)
    try:
        expect(problem).to_have_count(1)
        for port in site.controls:
            # One control plane hears of it from the other.
            wait_until(lambda port=port: is_told_at(port), "the frozen worker in `toolway status`")
    finally:
        worker.send(signal.SIGCONT)
    expect(problem).to_have_count(0)
    wait_until(lambda: site.members("worker"), "the worker")


def test_a_page_that_is_opened_while_both_control_planes_are_down_loads_once_they_are_back(visit, site):
    page = visit("")
    for control in site.controls.values():
        control.kill()
    try:
        expect(page.locator(".bar")).to_contain_text("Offline")
        page.get_by_role("link", name="Config").click()
        expect(alert(page)).to_contain_text("does not answer (HTTP 502)")
    finally:
        for port in site.controls:
            site.start_control(port)
    expect(page.get_by_role("link", name="shop", exact=True)).to_be_visible()
    expect(page.locator(".banner")).to_have_count(0)
    wait_until(lambda: site.members("worker") and site.members("retrieval"), "the members")
