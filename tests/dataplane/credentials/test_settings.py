import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.json_format import ParseDict

from controlplane.state import validation
from toolway.errors import UserError
from toolway.v1.backend_pb2 import Backend

FORM = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
PEM = ec.generate_private_key(ec.SECP256R1()).private_bytes(*FORM).decode()
SECRET = {"value": "hush-hush"}
CLIENT = {"issuer": "https://id.test", "client_id": "me"}
AWS = {"service": "execute-api", "region": "eu-west-1"}
ACCOUNT = {
    "client_email": "a@b.test",
    "private_key": PEM,
    "private_key_id": "1",
    "token_uri": "https://t.test",
}


def check(credential, **fields):
    fields = fields or {"urls": ["https://mcp.test/mcp"]}
    validation.check(ParseDict({"name": "a", "credential": credential} | fields, Backend()))


def google(**changes):
    return {"google_service_account": {"key": {"value": json.dumps(ACCOUNT | changes, indent=2)}}}


@pytest.mark.parametrize(
    "credential",
    [
        {"oauth": {}},
        {"oauth": {"client_id": "public"}},
        {"on_behalf_of": CLIENT | {"private_key": {"value": PEM.replace("\n", "\r\n")}}},
        {"aws": AWS | {"role_arn": "arn:aws:iam::123456789012:role/team/reader"}},
        google(),
    ],
)
def test_a_sound_credential_is_taken(credential):
    check(credential)


@pytest.mark.parametrize(
    ("credential", "fields", "words"),
    [
        ({"oauth": {}}, {"urls": ["http://mcp.test/mcp"]}, "only a server on HTTPS"),
        ({"oauth": {}}, {"openapi": "https://a.test/api.json"}, "it needs `issuer`"),
        (
            {"client_credentials": CLIENT | {"private_key": SECRET}},
            {},
            "private_key: this is not an unencrypted",
        ),
        ({"oauth": CLIENT | {"private_key": {"value": PEM}, "client_secret": SECRET}}, {}, "not both"),
        ({"oauth": CLIENT | {"key_id": "1"}}, {}, "go with a `private_key`"),
        ({"google_service_account": {"key": SECRET}}, {}, "not the JSON key file"),
        (google(private_key="hush-hush"), {}, "not an unencrypted"),
        (google(token_uri="http://t.test"), {}, "must be on HTTPS"),
        ({"aws": {"service": "s3"}}, {}, "aws.region"),
        ({"aws": AWS | {"secret_access_key": SECRET}}, {}, "together"),
        ({"aws": AWS | {"role_arn": "reader"}}, {}, "role_arn"),
        ({"user_secret": {"variable": "TOKEN"}}, {}, "only to a backend with `command`"),
        ({"user_secret": {}}, {"command": ["x"]}, "variable: NAME"),
        ({"user_secret": {"variable": "TOKEN"}}, {"command": ["x"], "isolation": "shared"}, "cannot share"),
    ],
)
def test_a_credential_that_cannot_work_is_refused_without_its_secret(credential, fields, words):
    with pytest.raises(UserError, match=words) as caught:
        check(credential, **fields)
    assert "hush" not in str(caught.value)


def test_a_clients_secret_never_goes_to_an_issuer_that_the_backend_names():
    with pytest.raises(UserError, match="name the `issuer`"):
        check({"oauth": {"client_id": "me", "client_secret": SECRET}})
