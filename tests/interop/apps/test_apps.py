"""MCP Apps on the official `ext-apps` package. Two servers share the names of a view and some tools."""

import json
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.control import allow, identity
from tests.support.gateway import PATIENCE, Gateway, wait_until
from tests.support.mcp_tools import NODE_ENV, installed
from tests.support.needs import program
from tests.support.servers.scripted import Scripted
from tests.support.wire import META, MODERN, Wire

APPS = {"extensions": {META + "ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
LEGACY = "2025-11-25"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("apps"), installed("apps/node_modules")

    def bundle(name, *flags):
        command = [f"{packages}/.bin/esbuild", Path(__file__).with_name(name), "--bundle", "--minify", *flags]
        env = NODE_ENV | {"NODE_PATH": packages}
        subprocess.run([*command, f"--outfile={folder / name}"], env=env, check=True, capture_output=True)
        return (folder / name).read_text()

    bundle("server.mjs", "--platform=node", "--format=esm")
    bundle("host.mjs")
    (folder / "view.html").write_text(
        f"<output></output><button>Add</button><script>{bundle('view.mjs')}</script>"
    )
    return folder


@pytest.fixture(scope="module")
def gateway(bundles):
    def app(name):
        command = [installed("node/bin/node"), bundles / "server.mjs", name, bundles / "view.html"]
        return {"name": name, "command": list(map(str, command))}

    with Scripted(modern=True, tools=["echo"]) as plain:
        config = {
            "backends": [
                app("chart") | {"exclude": {"names": ["clear"]}},
                app("map"),
                {"name": "plain", "urls": [plain.url]},
            ],
            "identities": [identity(name) for name in ("ann", "bob", "cy", "di")],
            "toolsets": [{"name": "maps", "tools": ["map__*"], "pinned_for": ["identity:di"]}],
            "policies": [
                allow("all", "*", subject="identity:ann"),
                allow("most", "*", subject="identity:bob") | {"deny": ["map__add_to_map", "map__reset"]},
                allow("pinned", "*", subject="identity:di"),
                allow("no-views", "map__show", subject="identity:cy"),
            ],
        }
        with Gateway(config) as gateway:
            gateway.plain = plain
            yield gateway


def key_of(name):
    return identity(name)["api_key"]["value"]


def client(gateway, capabilities=APPS, path="/mcp", who="ann", revision=LEGACY):
    return Wire(gateway.port, revision, path=path, key=key_of(who), capabilities=capabilities)


def tools_of(wire):
    return {tool["name"]: tool.get("_meta", {}) for tool in wire.request("tools/list")["tools"]}


def test_an_app_renders_and_calls_its_tool_in_a_browser(gateway, bundles):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        address = gateway.url.replace("/mcp", "/host")
        page.route(address, lambda route: route.fulfill(content_type="text/html", body="<body>"))
        # The browser takes a page that the test serves to be from the internet, and keeps it from loopback.
        page.context.grant_permissions(["local-network-access"])
        page.goto(address)
        page.add_script_tag(path=bundles / "host.mjs")
        page.evaluate("key => showTool('map__show', key)", key_of("ann"))
        view = page.frame_locator("iframe")
        expect(view.locator("output")).to_have_text("map in a view", timeout=PATIENCE * 1000)
        for count in (1, 2):
            view.get_by_role("button").click()
            expect(view.locator("output")).to_have_text(f"map counts {count}", timeout=PATIENCE * 1000)


def test_each_view_keeps_its_scheme_and_leads_to_its_own_backend(gateway):
    wire = client(gateway)
    listed = {resource["uri"] for resource in wire.request("resources/list")["resources"]}
    for name in ("chart", "map"):
        meta, uri = tools_of(wire)[f"{name}__show"], f"ui://{name}+counter/view.html"
        assert meta["ui"]["resourceUri"] == meta["ui/resourceUri"] == uri and uri in listed
        [view] = wire.request("resources/read", uri=uri)["contents"]
        assert view["uri"] == uri and view["text"].startswith(f"<title>{name}<")


def test_an_apps_call_passes_policy_and_never_reaches_another_backend(gateway):
    assert "chart and map each have" in client(gateway).error("tools/call", name="reset")["message"]
    assert client(gateway).error("tools/call", name="plan_map")["message"] == "Unknown tool: plan_map"
    wire = client(gateway, who="bob")
    assert wire.text("add_to_chart") == "chart counts 1"
    for name in ("add_to_map", "reset"):
        assert wire.error("tools/call", name=name)["message"] == f"Unknown tool: {name}"
        assert name not in tools_of(wire)

    def denied():
        return json.loads(gateway.run("calls", "--outcome", "denied", "--json").stdout)

    assert "map__add_to_map" in [line["name"] for line in wait_until(denied, "the audit lines")]


def test_an_app_whose_tool_the_config_leaves_out_reaches_no_other_backends(gateway):
    assert client(gateway).error("tools/call", name="clear")["message"] == "Unknown tool: clear"
    assert "clear" not in tools_of(client(gateway))
    assert client(gateway).text("map__clear") == "map is clear"


def test_the_model_never_meets_a_tool_that_is_only_for_the_app(gateway):
    for path in ("/mcp", "/mcp/map", "/mcp/maps"):
        names = " ".join(tools_of(client(gateway, {}, path)))
        assert "show" in names and "add_to" not in names
    for name, meta in tools_of(client(gateway)).items():
        assert "__" in name or meta["ui"]["visibility"] == ["app"]
    wire, name = client(gateway, path="/mcp?tools=search"), "map__add_to_map"
    for asked in ({"query": name}, {"backend": "map"}):
        found = wire.text("search_tools", asked)
        assert "add_to" not in found and "map__" in found
    for tool in ("describe_tool", "call_tool"):
        assert wire.text(tool, {"name": name}).count("add_to") == 1
        assert wire.text(tool, {"name": name}).startswith("Unknown tool")
    assert "Unknown tool" in wire.text("run_code", {"code": f"await call_tool({name!r}, {{}})"})


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_a_backend_is_told_of_apps_only_where_its_view_can_appear(gateway, revision):
    wire = client(gateway, revision=revision)
    assert wire.text("map__show") == "map in a view"
    assert wire.text("call_tool", {"name": "map__show"}) == "map as text"
    wire.call("plain__echo")
    assert META + "ui" not in json.dumps(gateway.plain.seen("tools/call"))


@pytest.mark.parametrize(("path", "who"), [("/mcp/maps", "ann"), ("/mcp", "cy")])
def test_a_view_that_cannot_be_read_is_neither_named_nor_promised(gateway, path, who):
    wire = client(gateway, path=path, who=who)
    assert tools_of(wire)["map__show"] == {"ui": {}}
    assert wire.text("map__show") == "map as text"


def test_a_pinned_tool_shows_its_view_beside_the_search_tools(gateway):
    assert client(gateway, path="/mcp?tools=search").text("call_tool", {"name": "map__show"}) == "map as text"
    wire = client(gateway, path="/mcp?tools=search", who="di")
    assert {"search_tools", "map__show", "reset"} <= tools_of(wire).keys()
    assert wire.text("map__show") == "map in a view"
    # No view of the chart can appear here, so an app's own names can only be the map's.
    assert wire.text("reset") == "map is reset"
    [view] = wire.request("resources/read", uri="ui://counter/view.html")["contents"]
    assert view["text"].startswith("<title>map<")


def test_a_backends_own_endpoint_declares_apps_and_has_the_tools_of_hosts(gateway):
    wire = client(gateway, path="/mcp/map")
    assert wire.greeting["result"]["capabilities"]["extensions"] == APPS["extensions"]
    assert tools_of(wire)["show"]["ui"]["resourceUri"] == "ui://counter/view.html"
    assert "zoom" in tools_of(wire)
    assert (wire.text("zoom"), wire.text("reset")) == ("zoomed", "map is reset")
