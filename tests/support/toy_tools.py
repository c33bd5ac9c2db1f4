"""Tools written in a line each, for the tests of chains and rewrite rules."""

import json

import msgspec

from toolway.catalog import Outline, Tool


def tool(listed, *arguments, about="", returns=(), route="", links=()):
    """An argument is "name", "name?" if optional, either with ": description", or a (name, schema) pair."""
    properties, required = {}, []
    for argument in arguments:
        if isinstance(argument, str):
            name, _, description = argument.partition(": ")
            argument = name, {"type": "string", "description": description}
        name, schema = argument
        properties[name.removesuffix("?")] = schema
        required += [] if name.endswith("?") else [name]
    definition = {
        "description": about,
        "inputSchema": {"type": "object", "properties": properties, "required": required},
        "outputSchema": {"type": "object", "properties": {field: {"type": "string"} for field in returns}},
    }
    outline = Outline(*route.split(), links=list(links)) if route else None
    backend, _, name = listed.partition("__")
    return Tool(
        backend=backend,
        name=name,
        source=name,
        listed=listed,
        definition=json.dumps(definition).encode(),
        outline=msgspec.msgpack.encode(outline) if outline else b"",
    )


FARM = [
    tool("farm__CreateField", "Name", returns=["FieldId"], about="Creates a field."),
    tool("farm__ListFields", about="Lists the fields."),
    tool("farm__CreateBarn", "FieldId", returns=["BarnId"], about="Creates a barn in a field."),
    tool("farm__ListBarns", "BarnIds?", about="Lists the barns."),
    tool("farm__CreateGrainSilo", returns=["GrainSiloId"], about="Creates a grain silo."),
    tool("farm__AttachGrainSilo", "BarnId", "GrainSiloId", about="Attaches a grain silo to a barn."),
    tool("farm__DeleteGrainSilo", "GrainSiloId", about="Deletes a grain silo."),
    tool("farm__GetWeather", about="Reports the weather."),
]
