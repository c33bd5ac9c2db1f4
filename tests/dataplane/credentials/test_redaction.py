import json

import pytest

from dataplane.credentials.redaction import Redactor, secrets_in_environment
from tests.dataplane.backends.mcp.test_every_transport import KINDS, mounted
from tests.support.backend_side import Recorder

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
