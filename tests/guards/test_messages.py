"""Where in an MCP message a guard looks for fields."""

import json

from toolway.guards.scanner import Form, Scanner, Wanted

SCANNER = Scanner(Wanted(("card",), (), ("salary", "name")))


def masked(message):
    return json.loads(SCANNER.mask(json.dumps(message).encode(), Form.MESSAGE).json)


def test_fields_and_numbers_are_found_in_each_meta_and_under_keys_that_mcp_lacks():
    def result(field, card):
        own = {"salary": field, "name": field, "card": card}
        link = {"type": "resource_link", "uri": "a://b", "name": "Pay slip", "_meta": own}
        file = {"type": "resource", "resource": {"uri": "a://b", "text": "", "_meta": own}, "rows": [own]}
        messages = [{"role": "user", "content": link}]
        return {
            "content": [link, file],
            "messages": messages,
            "_meta": own,
            "toolResult": own,
            "salary": field,
        }

    assert masked(result(98765, 4111111111111111)) == result("[masked field]", "[masked card]")


def test_a_schema_keeps_the_properties_that_have_a_fields_name():
    schema = {"type": "object", "properties": {"salary": {"type": "number"}}}
    for message in ({"name": "pay", "inputSchema": schema}, {"message": "?", "requestedSchema": schema}):
        assert masked(message) == message
