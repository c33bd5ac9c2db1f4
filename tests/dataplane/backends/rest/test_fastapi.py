"""A real service, driven through its own document by the official client."""

import base64
import socket
import threading
from typing import Annotated, Literal

import pytest
import uvicorn
from fastapi import Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, Response, UploadFile
from fastapi.security import APIKeyHeader
from mcp import Client
from pydantic import BaseModel

from tests.support.gateway import OPEN_TO_ALL, Gateway

pytestmark = pytest.mark.anyio
KEY = "the-key-of-the-archive"
PIXELS = bytes(range(256))


def check_key(key: Annotated[str, Depends(APIKeyHeader(name="X-Archive-Key"))]):
    if key != KEY:
        raise HTTPException(403)


app = FastAPI(dependencies=[Depends(check_key)], generate_unique_id_function=lambda route: route.name)
stored = {}


class Folder(BaseModel):
    name: str
    colour: Literal["red", "blue"] | None = None
    children: list["Folder"] = []


@app.post("/folders/{owner}")
def create_folder(
    owner: int,
    folder: Folder,
    tag: Annotated[list[str], Query()],
    x_reason: Annotated[str | None, Header()] = None,
    theme: Annotated[str | None, Cookie()] = None,
):
    return {"owner": owner, "folder": folder, "tags": tag, "reason": x_reason, "theme": theme}


@app.post("/files", status_code=201)
def upload(files: list[UploadFile], title: Annotated[str, Form()], cover: UploadFile | None = None):
    stored.update({file.filename: file.file.read() for file in (*files, cover)})
    return [{"name": file.filename, "type": file.content_type, "title": title} for file in files]


@app.get("/files/{name}")
def download(name: str):
    if name not in stored:
        raise HTTPException(404, "no such file")
    return Response(stored[name], media_type="image/png")


@pytest.fixture(scope="module")
def gateway():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        document = f"http://127.0.0.1:{listener.getsockname()[1]}/openapi.json"
        backend = {"name": "archive", "openapi": document, "credential": {"api_key": {"env": "KEY"}}}
        with Gateway({"backends": [backend], "policies": OPEN_TO_ALL}, {"KEY": KEY}) as running:
            yield running
        server.should_exit = True
        thread.join()


async def test_every_kind_of_argument_reaches_the_handler(gateway):
    folder = {"name": "é", "colour": None, "children": [{"name": "b", "colour": "red", "children": []}]}
    arguments = {"owner": 2**60, "tag": ["a b", "c&d"], "x-reason": "why", "theme": "dark", "body": folder}
    async with Client(gateway.url) as client:
        result = await client.call_tool("archive__create_folder", arguments)
    expected = {"owner": 2**60, "folder": folder, "tags": ["a b", "c&d"], "reason": "why", "theme": "dark"}
    assert result.structured_content == expected


async def test_an_upload_comes_back_byte_for_byte(gateway):
    encoded = base64.b64encode(PIXELS).decode()
    form = {"files": [f"data:image/png;name=a b.png;base64,{encoded}"], "cover": encoded, "title": "aGk="}
    async with Client(gateway.url) as client:
        uploaded = await client.call_tool("archive__upload", {"body": form})
        images = [
            await client.call_tool("archive__download", {"name": name}) for name in ("a b.png", "cover")
        ]
    assert uploaded.structured_content == {
        "result": [{"name": "a b.png", "type": "image/png", "title": "aGk="}]
    }
    assert [image.content[0].data for image in images] == [encoded, encoded]


async def test_faults_reach_the_model_as_results(gateway):
    async with Client(gateway.url) as client:
        missing = await client.call_tool("archive__download", {"name": "nothing"})
        invalid = await client.call_tool("archive__upload", {"body": {"files": []}})
    assert missing.is_error and "no such file" in missing.content[0].text
    assert invalid.is_error and '"title" is a required property' in invalid.content[0].text


async def test_select_trims_a_reply(gateway):
    arguments = {"owner": 1, "tag": ["a"], "body": {"name": "n"}}
    async with Client(gateway.url) as client:
        call = {"name": "archive__create_folder", "arguments": arguments, "select": "folder.name"}
        assert (await client.call_tool("call_tool", call)).structured_content == {"result": "n"}
