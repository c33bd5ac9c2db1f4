"""Whatever a backend answers, the gateway's reply is strict JSON in UTF-8, and comes without a timeout."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest

from tests.support.wire import Wire

MCP = ["json", "stream", "sse", "stdio"]
RESULT = b'{"content":[{"type":"text","text":"before %b after"}],"structuredContent":{"n":%b}}'
# The Python SDK writes the id first, and the TypeScript SDK last.
ENVELOPES = [b'{"jsonrpc":"2.0","id":@ID@,"result":%b}', b'{"result":%b,"jsonrpc":"2.0","id":@ID@}']
UNCLEAN_TEXT = [
    rb"\ud83d",
    rb"\ude00\ud83d",
    rb"\\\ud83d",
    b"\xe9",
    b"\xed\xa0\xbd",
    b"\xf0\x9f",
    b"\t\0",
    rb"C:\x",
]
UNCLEAN_NUMBERS = [b"NaN", b"-Infinity", b"1e999", b"9" * 5000]
JUNK = [*UNCLEAN_TEXT, b'"', b"\\", b"{", b"}", b"]", b",", b"null", b"\xef\xbb\xbf", b"[" * 2000]


def post(client, name, arguments):
    """The reply, which must pass a strict parser. `arguments` are bytes, so that they too can be unclean."""
    body = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%b","arguments":%b}}'
    with closing(http.client.HTTPConnection("127.0.0.1", client.port, timeout=60)) as link:
        link.request("POST", "/mcp", body % (name.encode(), arguments), client.headers)
        data = link.getresponse().read()
    msgspec.json.decode(data.decode(), type=msgspec.Raw)
    reply = json.loads(data, parse_int=str)
    assert (reply["id"], ("result" in reply) != ("error" in reply)) == ("1", True)
    return reply


def say(client, backend, message):
    return post(client, f"{backend}__say", b'{"hex":"%b"}' % message.hex().encode())


@pytest.mark.parametrize("backend", [*MCP, "rest"])
def test_unclean_json_loses_no_result(odd, backend):
    client = Wire(odd.port)
    for text, number in [
        *((text, b"1") for text in UNCLEAN_TEXT),
        *((b"", each) for each in UNCLEAN_NUMBERS),
    ]:
        if backend == "rest" and b"\0" in text:
            continue
        value = RESULT % (text, number)
        result = say(client, backend, value if backend == "rest" else ENVELOPES[0] % value)["result"]
        got = result["structuredContent"] if backend == "rest" else result
        words = got["content"][0]["text"]
        assert (words[:7], words[-6:], "n" in got["structuredContent"]) == ("before ", " after", True), text


@pytest.mark.parametrize("backend", MCP)
@pytest.mark.parametrize(
    "envelope",
    [
        b'\xef\xbb\xbf{"jsonrpc":"2.0","id":@ID@,"result":%b}',
        b'{"jsonrpc":"2.0","id":"@ID@","result":%b}',
        b'{"jsonrpc":"2.0","id":@ID@.0,"result":%b,"error":{},"method":null}',
        b'{"id":@ID@,"result":%b}',
        b'\x1b[0m{"jsonrpc":"2.0","id":@ID@,"result":%b}\0',
        b'{"jsonrpc":"2.0","result":%b}',
        b'{"jsonrpc":"2.0","id":null,"result":%b}',
        b'{"jsonrpc":"2.0","id":@ID@,"result":%b, }',
        b'{"jsonrpc":"2.0","id":@ID@,"result":%b},',
        b'{"jsonrpc":"2.0","id":@ID@,"result":%b} done',
        b'{"jsonrpc":"2.0","method":"notifications/x"}{"jsonrpc":"2.0","id":@ID@,"result":%b}',
        b'{"jsonrpc":"2.0","id":@ID@,"result":%b} {"level":"info","msg":"cut sh',
    ],
)
def test_a_lax_envelope_loses_no_result(odd, backend, envelope):
    reply = say(Wire(odd.port), backend, envelope % (RESULT % (b"and", b"1")))
    assert reply["result"]["content"][0]["text"] == "before and after"


@pytest.mark.parametrize(
    ("result", "text", "failed"),
    [
        (b'{"content":"Paid"}', "Paid", False),
        (b'{"content":["Paid"],"isError":"false"}', "Paid", False),
        (b'{"content":{"type":"text","text":"Declined"},"isError":1}', "Declined", True),
        (b'{"content":{"paid":19.90}}', '{"paid":19.90}', False),
    ],
)
def test_a_result_with_fields_of_the_wrong_type_is_not_lost(odd, result, text, failed):
    got = say(Wire(odd.port), "json", ENVELOPES[0] % result)["result"]
    assert (got["content"], got.get("isError", False)) == ([{"type": "text", "text": text}], failed)


@pytest.mark.parametrize("backend", MCP)
def test_an_error_in_a_form_of_its_own_is_passed_on(odd, backend):
    reply = say(Wire(odd.port), backend, b'{"jsonrpc":"2.0","id":@ID@,"error":"No such city"}')
    assert reply["error"]["message"] == "No such city"


@pytest.mark.parametrize("backend", MCP)
def test_an_error_without_an_id_ends_its_call(odd, backend):
    reply = say(
        Wire(odd.port), backend, b'{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"No"}}'
    )
    assert reply["error"]["message"] == "No"


def test_an_answer_to_a_notification_is_not_taken_for_that_of_a_call(odd):
    assert Wire(odd.port).text("chatty__echo") == "{}"


@pytest.mark.parametrize("backend", ["sse", "stdio"])
@pytest.mark.parametrize(
    ("nameless", "text"),
    [
        (b'{"jsonrpc":"2.0","result":%b}' % (RESULT % (b"and", b"1")), "before and after"),
        (b'{"result":{"content":[{"type":"te', "not valid JSON-RPC"),
    ],
)
def test_a_reply_without_an_id_goes_to_the_call_that_gets_no_other(odd, backend, nameless, text):
    client = Wire(odd.port)
    with ThreadPoolExecutor() as threads:
        # The server answers once it has both calls, the first without an id.
        first = threads.submit(
            post, client, f"{backend}__say", b'{"hex":"%b","pair":0}' % nameless.hex().encode()
        )
        whole = ENVELOPES[0] % (RESULT % (b"not", b"1"))
        second = post(client, f"{backend}__say", b'{"hex":"%b","pair":1}' % whole.hex().encode())
    assert second["result"]["content"][0]["text"] == "before not after"
    assert text in first.result()["result"]["content"][0]["text"]


def test_a_child_may_indent_its_messages(odd):
    message = json.dumps({"jsonrpc": "2.0", "id": "@ID@", "result": {"content": "Paid"}}, indent=2).encode()
    assert say(Wire(odd.port), "stdio", b"{\n" + message)["result"]["content"][0]["text"] == "Paid"


def test_a_brace_too_many_cuts_no_result_short(odd):
    reply = say(
        Wire(odd.port), "json", b'{"jsonrpc":"2.0","id":@ID@,"result":{"content":[]}},"isError":true}}'
    )
    assert "not valid JSON-RPC" in reply["result"]["content"][0]["text"]


def test_a_childs_log_of_its_reply_does_not_stand_in_for_the_reply(odd):
    whole = ENVELOPES[0] % (RESULT % (b"and", b"1"))
    logs = b'Sending %b...\n{"level":"info","id":@ID@,"result":"ok"}\n' % whole[:60]
    assert say(Wire(odd.port), "stdio", logs + whole)["result"]["content"][0]["text"] == "before and after"


@pytest.mark.parametrize("text", [rb"\ud83d", b"\xe9"])
def test_unclean_text_in_an_argument_reaches_the_backend_as_valid_text(odd, text):
    reply = post(Wire(odd.port), "json__echo", b'{"q":"a%b \\\\ud83d \\ud83d\\ude00"}' % text)
    assert json.loads(reply["result"]["content"][0]["text"]) == {"q": "a\ufffd \\ud83d \U0001f600"}


def test_half_an_emoji_is_repaired_in_arguments_that_come_as_a_string(odd):
    said = Wire(odd.port).text("call_tool", {"name": "json__echo", "arguments": '{"q": "a\\ud83d"}'})
    assert json.loads(said) == {"q": "a\ufffd"}


def damaged(chance):
    """A reply whose result is damaged, or which is cut short after its result began."""
    result = bytearray(RESULT % (b"and", b"1"))
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(result))
        result[at : at + chance.choice([0, 0, 1, 9])] = chance.choice([b"", *JUNK])
    message = chance.choice(ENVELOPES) % bytes(result)
    return message if chance.random() < 0.8 else message[: chance.randrange(40, len(message))]


@pytest.mark.parametrize("backend", [*MCP, "rest"])
def test_any_damaged_reply_ends_its_call_with_a_valid_reply(odd, backend):
    def try_some(seed):
        client, chance = Wire(odd.port), random.Random(seed)
        for _ in range(20):
            say(client, backend, damaged(chance))
        return client.text("json__echo" if backend == "rest" else f"{backend}__echo")

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(try_some, range(6))) == ["{}"] * 6
