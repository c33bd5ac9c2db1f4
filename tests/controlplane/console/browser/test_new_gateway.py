"""The console of `toolway up`, from an empty config file on."""

import pytest
from playwright.sync_api import expect

from tests.controlplane.console.browser.steps import fill, save, words
from tests.support.gateway import Gateway, wait_until
from tests.support.servers.scripted import Scripted


@pytest.fixture
def site():
    with Gateway("") as gateway:
        gateway.console = f"http://127.0.0.1:{gateway.port + 3}/"
        yield gateway


def test_a_first_server_is_mounted_and_the_first_policy_says_that_it_ends_the_starting_key(visit, site):
    page = visit("")
    page.get_by_role("link", name="Nothing is mounted").click()
    with Scripted(tools=["echo"]) as server:
        fill(page, name="wiki", urls=server.url)
        save(page, "identity:default.*gains tools of wiki")
        page.goto("#/backends")
        expect(page.get_by_role("row", name="wiki")).to_contain_text(words("ok.*mcp.*1"))
    page.goto("#/edit?kind=policies")
    fill(page, name="open", subjects="anonymous", allow="wiki__*")
    save(page, "identity:default loses every tool.*anonymous.*gains 1 tool")
    wait_until(lambda: not site.key, "the end of the starting key")


def test_a_config_file_that_is_refused_is_a_problem_until_it_is_mended(visit, site):
    page = visit("")
    site.write("backends: [{name: wiki, credentail: {}}]")
    expect(page.locator(".problems li.bad", has_text="credentail")).to_be_visible()
    expect(page.locator(".bar")).not_to_contain_text("Healthy")
    site.write("backends: []")
    expect(page.locator(".bar")).to_contain_text("Healthy")
