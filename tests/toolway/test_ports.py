import pytest

from toolway.errors import UserError
from toolway.net.ports import Address


@pytest.mark.parametrize(
    ("text", "host", "written"),
    [
        ("8401", "127.0.0.1", "127.0.0.1:8401"),
        (":8401", "127.0.0.1", "127.0.0.1:8401"),
        (" control_1.test:8401\r", "control_1.test", "control_1.test:8401"),
        ("[::1]:8401", "::1", "[::1]:8401"),
    ],
)
def test_an_address_is_read_as_people_type_it(text, host, written):
    assert Address.parse(text) == (host, 8401)
    assert str(Address.parse(text)) == written


@pytest.mark.parametrize(
    "text",
    ["", "host", "host:port", "host:70000", "http://host:1", "h:²", "::1", "a:1,b:2", "h:" + "1" * 5000],
)
def test_anything_else_is_refused_with_the_form_to_use(text):
    with pytest.raises(UserError, match="HOST:PORT"):
        Address.parse(text)
