"""The commands beside a running gateway, typed with no flags to find it."""

import json
import re
import shlex
import sys

import pytest

from tests.support.gateway import TOOLWAY, Gateway, Process, free_port, toolway, wait_until
from toolway_cli.demo import HERE, HINTS, shop

KEYS = {"CLERK_KEY": "clerk-0123456789abcdef", "BOSS_KEY": "boss-0123456789abcdef"}
CONFIG = """\
backends:
  - name: shop
    openapi: {document}
    urls: {url}
    credential: {{bearer: {{env: SHOP_TOKEN}}}}
  - name: personal
    openapi: {document}
    urls: {url}
    include: {{names: listOrders}}
    credential: {{user_secret: {{}}}}
identities:
  - {{name: clerk, api_key: {{env: CLERK_KEY}}}}
  - {{name: boss, api_key: {{env: BOSS_KEY}}}}
policies:
  - {{name: everything, subjects: "identity:boss", allow: "*"}}
  - {{name: small-orders, subjects: "identity:clerk", allow: shop__createOrder, when: args.body.quantity < 3}}
"""


@pytest.fixture(scope="module")
def gateway():
    with shop.serve("planted-token") as url:
        config = CONFIG.format(document=HERE / "shop.yaml", url=url)
        with Gateway(config, KEYS | {"SHOP_TOKEN": "planted-token"}) as running:
            yield running


def run(gateway, line, code=0, **options):
    done = gateway.run(*shlex.split(line), **options)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout if code == 0 else done.stdout + done.stderr


def test_every_command_that_the_demo_suggests_works_from_any_folder(tmp_path):
    with Process([*TOOLWAY, "demo", "--listen", free_port()], tmp_path) as demo:
        demo.expect(lambda: HINTS in demo.output())
        (elsewhere := tmp_path / "elsewhere").mkdir()
        lines = [shlex.split(line)[1:] for line in HINTS.splitlines() if line.startswith("  toolway")]
        done = [
            toolway(*words, cwd=elsewhere, env={"XDG_STATE_HOME": str(tmp_path / "state")}) for words in lines
        ]
        assert [each.returncode for each in done] == [0] * 6, [each.stderr for each in done]
        found, delivered, refunded, handbook, chain, status = (each.stdout for each in done)
        assert "shop__refundOrder" in found
        assert [order["id"] for order in json.loads(delivered)["orders"]] == ["ord_1001", "ord_1003"]
        assert json.loads(refunded)["status"] == "refunded"
        assert "30 days" in handbook
        assert "shop__createOrder" in chain
        assert "support" in status
        assert demo.stop() == 0


def test_search_and_call_have_the_rights_of_the_caller(gateway):
    found = json.loads(run(gateway, "search order --as clerk --json"))
    assert [tool["name"] for tool in found["tools"]] == ["shop__createOrder"]
    assert "needs a key" in run(gateway, "search order", code=4)
    run(gateway, "call shop__listOrders --as clerk", code=5)
    assert "Did you mean 'shop__listOrders'?" in run(gateway, "call shop__list_orders --as boss", code=5)
    assert "listOrders" not in run(gateway, "call shop__list_orders --as clerk", code=5)
    assert "no order 9" in run(gateway, "call shop__getOrder orderId=9 --as boss", code=1)
    picked = run(
        gateway, "call shop__getOrder - --as boss --select quantity", input='{"orderId": "ord_1002"}'
    )
    assert "12" in picked
    assert "paid" not in picked


def test_search_can_say_how_each_score_came_about(gateway):
    [first, *_] = json.loads(run(gateway, "search refund an order --as boss --explain --json"))["tools"]
    assert first["name"] == "shop__refundOrder"
    assert first["explanation"]["features"]


def test_explain_names_the_deciding_policy(gateway):
    asked = "explain shop__createOrder --subject clerk body.customerId=c body.productId=p body.quantity="
    assert "small-orders" in run(gateway, f"{asked}2")
    [verdict] = json.loads(gateway.run(*shlex.split(f"{asked}3 --json")).stdout)["verdicts"]
    assert (verdict["visible"], verdict["allowed"]) == (True, False)
    assert "refused" in run(gateway, f"{asked}3", code=4)


def test_get_shows_resources_and_never_a_secret(gateway):
    shown = run(gateway, "get backend shop")
    assert "bearer:" in shown
    assert "planted-token" not in shown
    assert run(gateway, "get tools --subject identity:clerk").splitlines()[1].startswith("shop__createOrder")
    assert "Did you mean 'policies'?" in run(gateway, "get polices", code=1)
    assert "admin token" in run(gateway, "get policies", code=4, env={"TOOLWAY_ADMIN_TOKEN": "wrong"})


def test_apply_prunes_only_when_told_to(gateway):
    file = gateway.folder / "more.yaml"
    file.write_text("policies: [{name: reports, subjects: 'identity:clerk', allow: shop__getSalesReport}]")
    assert "identity:clerk would gain shop__getSalesReport" in run(gateway, "apply more.yaml --dry-run")
    assert "Created policies/reports" in run(gateway, "apply more.yaml")
    file.write_text("policies: []")
    refusal = run(gateway, "apply more.yaml", code=1)
    assert "policies/reports" in refusal
    assert "--prune" in refusal
    assert "Deleted policies/reports" in run(gateway, "apply more.yaml --prune --wait")


def test_a_broken_backend_is_added_found_in_status_and_deleted(gateway):
    assert "desk serves 4 tools" in run(gateway, f"add --name desk {sys.executable} {HERE / 'support.py'}")
    assert "fails" in run(gateway, f"add --name broken --kind mcp http://127.0.0.1:{free_port()}/mcp", code=6)
    assert "Problem: backend broken" in run(gateway, "status", code=6)
    assert re.search(r"broken +(down|failing) +0 .*\ndesk +ok +4 ", run(gateway, "get backends"))
    run(gateway, "delete backends desk nosuch", code=5)
    assert run(gateway, "delete backends desk broken") == "Deleted backends/desk\nDeleted backends/broken\n"


def test_status_tells_when_a_backend_last_refused_the_credential(gateway):
    url = json.loads(run(gateway, "get backends shop --json"))["urls"][0]
    run(gateway, f"add --name expired --server {url} --bearer-env OLD {HERE / 'shop.yaml'}", env={"OLD": "x"})
    assert "401" in run(gateway, "call expired__listOrders --as boss", code=1)
    told = r"backend expired: 1 of 1 calls failed in the last 60 s: .*\b401\b.*\n  Check its `credential`"
    wait_until(lambda: re.search(told, gateway.run("status").stdout), "the notice")
    run(gateway, "delete backends expired")


def test_a_changed_definition_is_shown_and_served_once_accepted(gateway):
    server = gateway.folder / "desk.py"
    server.write_text((HERE / "support.py").read_text())
    backend = {"name": "reviewed", "command": [sys.executable, "desk.py"], "changes": "review"}
    (gateway.folder / "review.json").write_text(json.dumps({"backends": [backend]}))
    run(gateway, "apply review.json --wait")
    server.write_text(server.read_text().replace("as solved", "as spam"))
    assert "waits for review" in run(gateway, "refresh reviewed")
    shown = run(gateway, "changes reviewed")
    assert "as spam" in shown
    run(gateway, "accept reviewed", code=2)
    assert "as solved" in run(gateway, "get tool reviewed__close_ticket")
    run(gateway, re.search("toolway (accept .*)", shown)[1])
    assert "as spam" in run(gateway, "get tool reviewed__close_ticket")


def test_a_users_secret_is_set_used_and_revoked(gateway):
    run(gateway, "credentials set personal identity:boss", input="planted-token\n")
    assert "identity:boss" in run(gateway, "credentials list")
    assert "ord_1001" in run(gateway, "call personal__listOrders --as boss")
    assert "Revoked 1 credential." in run(gateway, "credentials revoke --backend personal")


def test_a_backup_restores_into_another_gateway_with_working_secrets(gateway):
    run(gateway, "rotate-keys")
    run(gateway, "export backup")
    backup = gateway.folder / "backup"
    assert b"planted-token" not in backup.read_bytes()
    with Gateway({}, {"TOOLWAY_SECRET_KEY": gateway.env["TOOLWAY_SECRET_KEY"]}) as other:
        assert "replace" in run(other, f"restore {backup}", code=1)
        run(other, f"restore {backup} --replace")
        wait_until(
            lambda: "ord_1001" in other.run("call", "shop__listOrders", "--key", KEYS["BOSS_KEY"]).stdout
        )
