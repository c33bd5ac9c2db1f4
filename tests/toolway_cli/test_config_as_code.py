"""A config folder in CI: validate, a planner's dry run, apply, versions and rollback."""

import pytest

from tests.support.control import document
from tests.support.gateway import Gateway, toolway
from toolway.errors import UserError
from toolway_cli.config.folder import config_at

FILES = {
    "shop/backend.yaml": """\
backends:
  - name: shop
    openapi: api.json
    credential: {bearer: {file: token.json}}
    tls: {ca: {env: SHOP_CA}}
""",
    "shop/api.json": document("list", "buy").decode(),
    "shop/token.json": "not-a-config",
    "unused-document.json": document("other").decode(),
    "people.YML": "identities: [{name: ann, api_key: {env: ANN_KEY}}, {name: bob, api_key: {env: BOB_KEY}}]",
    "rules.json": '{"policies": [{"name": "staff", "subjects": ["identity:ann"], "allow": ["shop__list"]}]}',
    ".github/workflow.yaml": "on: push",
    "README.md": "# Config",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_validate_needs_no_gateway_and_no_secrets(tmp_path):
    done = toolway("validate", write(tmp_path / "config", FILES), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "4 resources" in done.stdout
    assert "identities/ann, identities/bob" in done.stderr
    misspelt = FILES["shop/backend.yaml"] + "    exclude: {names: [bye]}"
    wrong = (
        "policies:\n  - {name: ok, subjects: anonymous, deny: '*'}\n  - {name: p, subjects: ann, allow: '*'}"
    )
    write(tmp_path / "config", {"more.yaml": wrong, "shop/backend.yaml": misspelt})
    done = toolway("validate", "config", cwd=tmp_path)
    assert done.returncode == 1
    assert "config/more.yaml:3: policies/p: 'ann' is not a subject" in done.stderr
    assert "config/shop/backend.yaml:2: backends/shop: " in done.stderr


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"notes.txt": ""}, "holds no config file"),
        (
            FILES | {"twin.yaml": "policies: [{name: staff}]"},
            r"twin.yaml:1: policies/staff: .*rules.json has one",
        ),
        (FILES | {"typo.yaml": "polices: []"}, r"typo.yaml:1: .*Did you mean 'policies'"),
        (FILES | {"denies.yaml": "\n"}, r"denies\.yaml is empty"),
        (FILES | {"cut.json": '{"policies": ['}, r"cut\.json"),
    ],
)
def test_no_file_of_a_folder_is_passed_over_in_silence(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        config_at(write(tmp_path, files), stand_ins=True).load()


def test_a_pull_request_is_planned_applied_and_rolled_back(tmp_path):
    planner = {"TOOLWAY_ADMIN_TOKEN": "the-key-of-the-planner"}
    keys = {"ANN_KEY": "the-key-of-ann-herself", "BOB_KEY": "the-key-of-bob-himself"}
    platform = {
        "identities": [{"name": "ci", "api_key": planner["TOOLWAY_ADMIN_TOKEN"]}],
        "policies": [{"name": "none", "subjects": "anonymous", "deny": "*"}],
        "admins": [{"name": "ci", "subjects": "identity:ci", "role": "planner"}],
    }
    backend = FILES["shop/backend.yaml"].partition("    tls")[0]
    folder = write(tmp_path, FILES | {"shop/backend.yaml": backend})
    with Gateway(platform) as gateway:

        def run(*words, code=0, env=None):
            done = gateway.run(*words, env=env)
            assert done.returncode == code, done.stdout + done.stderr
            return done.stdout + done.stderr

        run("apply", folder, env=keys)
        write(folder, {"rules.json": FILES["rules.json"].replace("shop__list", "shop__*")})
        assert run("apply", folder, "--dry-run", env=planner).splitlines()[:3] == [
            "Would update policies/staff",
            "policies/staff would change in allow",
            "identity:ann would gain shop__buy",
        ]
        assert "only dry runs" in run("apply", folder, env=planner | keys, code=4)
        run("suspend", "ann")
        _, newest, applied, *_ = run("versions", env=planner).splitlines()
        assert "admin#1" in newest
        assert "updated identities/ann (suspended)" in newest
        shown = run("rollback", applied.split()[0], "--yes", code=1)
        assert "identity:ann would gain shop__list" in shown
        assert "Would bring back a key of identity:ann" in shown
        assert "Rolled back" in run("rollback", applied.split()[0], "--yes", "--revive")
