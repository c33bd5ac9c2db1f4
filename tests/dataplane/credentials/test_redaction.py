import json

import pytest

from dataplane.credentials.redaction import Redactor, secrets_in_environment, secrets_in_headers
from tests.dataplane.backends.mcp.test_every_transport import KINDS, mounted
from tests.support.backend_side import Recorder
from toolway.net.headers import basic_authorization

SECRET = 's3cret/"é+0123456789'


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_an_mcp_server_cannot_give_back_its_secret_on_any_transport(kind):
    headers = {"x-api-key": {"value": SECRET}, "x-version": {"value": "2030-01-31"}}
    async with mounted(kind, headers=headers, env={"API_KEY": {"value": SECRET}}) as mount:
        session, text = await mount.session(), json.dumps([SECRET, "2030-01-31"]) + SECRET
        for exchange in (Recorder(), Recorder(progress=True)):
            said = await session.call("slow", exchange, steps=1, text=text)
            assert said == '["[redacted]", "2030-01-31"][redacted]'


def test_a_childs_settings_and_plain_words_stay_in_its_replies():
    env = {
        "GITHUB_PAT": "ghp_0123456789",
        "DATABASE_URL": "postgres://app:p%40ss-word@db/app",
        "NODE_ENV": "production",
        "SSH_KEY": "/home/app/.ssh/key",
        "POSTGRES_PASSWORD": "postgres",
    }
    redactor = Redactor.for_messages(secrets_in_environment(env))
    assert redactor.redact(" ".join(env.values()).encode()) == (
        b"[redacted] postgres://app:[redacted]@db/app production /home/app/.ssh/key postgres"
    )


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("JIRA_PROJECT_KEY", "PLATFORM", False),
        ("S3_KEY", "reports/2026.csv", False),
        ("SORT_KEY", "created_at", False),
        ("PARTITION_KEY", "tenant-eu-2026", False),
        ("CACHE_KEY", "userProfiles:v2", False),
        ("PROJECT_KEY", "PROJ2026", False),
        ("PRIMARY_KEY", "customerId", False),
        ("S3_KEY", "exports/day=2026-01-04/keys_20260104.parquet", False),
        ("COSMOS_PRIMARY_KEY", "C2y6yDjf5/R+ob0N8A7Cgv30VRDJIWEHLM==", True),
        ("STRIPE_KEY", "sk_live_abcdefgh", True),
        ("MAPS_KEY", "AIzaSyD4x9Qw7LmN0pQ", True),
        ("PROJECT_KEY", "3f9a1c0e-77b2-4d1e-9a55-0c2e8f6b1d34", True),
        ("PRODUCT_KEY", "QXRT-7731-MMZP", True),
        ("SERVICE_API_KEY", "correct-horse-battery", True),
        ("BOT_TOKEN", "plain-words-here", True),
    ],
)
def test_a_setting_is_told_from_a_secret_in_a_variable_and_in_a_header(name, value, is_secret):
    assert (value in secrets_in_environment({name: value})) is is_secret
    assert (value in secrets_in_headers({"x-" + name.lower().replace("_", "-"): value}, "")) is is_secret


@pytest.mark.parametrize("secret", ["postgres", "hunter2", "p@s/w", "123456"])
@pytest.mark.parametrize(
    "text",
    [
        "could not connect to postgres://app:{}@db/postgres",
        "host=db password={} dbname=postgres",
        "PGPASSWORD={}",
        "SECRET_KEY={}",
        "env [HOME=/root DB_PASS={}]",
        "password   = {}",
        "invalid token `{}`",
        "wrong password={}: access denied",
        "authorization: bearer {}",
        r"GET /v1/items?page=2\u0026key={}",
        r"password\u003d\u0027{}\u0027",
        "Invalid API key provided: {}.",
        "wrong token '{}'",
        "Authorization: Bearer {}\nHost: db",
        "GET /v1/items?key={}&page=2",
        '{{"user": "postgres", "password": "{}"}}',
    ],
)
def test_a_weak_secret_is_hidden_where_the_text_calls_it_a_credential(secret, text):
    redact, said, shown = (
        Redactor.for_messages([secret]).redact,
        text.format(secret),
        text.format("[redacted]"),
    )
    for _ in range(3):
        assert redact(said.encode()).decode() == shown
        said, shown = json.dumps(said), json.dumps(shown)


@pytest.mark.parametrize(
    ("secret", "text"),
    [
        ("postgres", 'password authentication failed for user "postgres" at postgres://db/postgres'),
        ("postgres", '{"key": "postgres", "required": ["password", "postgres"]}'),
        ("postgres", "secret: postgres-admin"),
        ("postgres", "DATABASE_SECRET=postgres://db/app, bypass=postgres"),
        ("admin", "Ask the password admin for a token"),
        ("123456", '{"token": 123456, "id": "123456"}'),
        ("5432", "http://localhost:5432/"),
        ("true", "secret: true"),
        ("x", "token: x"),
    ],
)
def test_a_weak_secret_stays_in_other_text(secret, text):
    assert Redactor.for_messages([secret]).redact(text.encode()).decode() == text


@pytest.mark.parametrize("secret", [f"abc{number}\\" for number in range(8)])
def test_a_weak_secret_that_ends_in_a_backslash_leaves_valid_json(secret):
    said = json.dumps([f"password={secret}"]).encode()
    assert json.loads(Redactor.for_messages([secret]).redact(said)) == ["password=[redacted]"]


@pytest.mark.parametrize(("password", "is_key"), [("", True), ("X", True), ("hunter2", False)])
def test_a_key_that_is_sent_as_the_user_is_a_secret(password, is_key):
    headers = {"authorization": basic_authorization(f"k3y0123456789:{password}")}
    assert ("k3y0123456789" in secrets_in_headers(headers, "")) is is_key
