"""What a person does in the console, for the browser tests."""

import re

from playwright.sync_api import expect

from tests.support.gateway import wait_until

READ_ONLY_TOKEN = "a-token-that-only-reads"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
PHONE = {"width": 390, "height": 800}


def key_of(name):
    return f"the-api-key-of-{name}"


def words(pattern):
    return re.compile(pattern, re.DOTALL)


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def field(where, name):
    return where.get_by_role("textbox", name=name, exact=True)


def alert(page):
    """Not the banner, which a slow answer on a busy machine may bring up for a moment."""
    return page.locator("main, dialog").get_by_role("alert")


def fill(page, **values):
    for name, value in values.items():
        field(page, name).fill(value)


def add_setting(page, message, key):
    page.get_by_label(f"Add a setting to {message}").select_option(key)
    button(page, f"Add to {message}").click()


def confirm(page, opener, told, label):
    """Opens a dialog, finds the pattern `told` in it, and presses its button `label`."""
    button(page, opener).click()
    expect(page.get_by_role("dialog")).to_contain_text(words(told))
    button(page.get_by_role("dialog"), label).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def save(page, told):
    confirm(page, "Preview the change", told, "Save")


def held_back(page, method, cause=lambda: None):
    """The route of the next request of this method, which gets no answer until it is `released`."""
    routes = []
    page.route(f"**/{method}", lambda route: routes.append(route), times=1)
    cause()
    # Playwright hands over routes only while it is asked something.
    return wait_until(lambda: page.title() and routes, method)[0]


def released(page, route):
    """Returns once the page has dealt with the answer, or has given up waiting for it."""
    route.fulfill(response=route.fetch())
    if response := route.request.response():
        response.finished()
    page.evaluate(
        "new Promise(done => requestIdleCallback(() => requestAnimationFrame(done), {timeout: 500}))"
    )


def fits_the_screen(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    parts = "[document.documentElement, ...document.querySelectorAll('.scroll, nav, dialog, button')]"
    return page.evaluate(f"{parts}.every(each => each.scrollWidth <= each.clientWidth)")
