"""Small OpenAPI documents, and a server that records what it is sent."""

import contextlib
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from google.protobuf.json_format import ParseDict

from controlplane.openapi import compile_document
from dataplane.backends.rest.request import Requests
from toolway.arguments import Arguments
from toolway.catalog.plan import decode_plan
from toolway.v1.backend_pb2 import Backend

STRING, INTEGER, BINARY = {"type": "string"}, {"type": "integer"}, {"type": "string", "format": "binary"}


def config(**settings):
    return ParseDict(
        {"name": "api", "openapi": "api.json", "urls": ["http://api.test"]} | settings, Backend()
    )


def document(paths, version="3.1.0", **rest):
    return {"swagger" if version == "2.0" else "openapi": version, "paths": paths} | rest


def catalog(spec, previous=None, root="api.json", **settings):
    return compile_document(config(**settings), root, {root: json.dumps(spec).encode()}, previous)


def tool(operation, path="/x", version="3.1.0", schemas=None, **settings):
    spec = document(
        {path: {"post": {"operationId": "op"} | operation}}, version, components={"schemas": schemas}
    )
    return catalog(spec, **settings).tools[0]


def parameter(name, place="query", schema=None, **rest):
    return {"name": name, "in": place, "schema": schema or {}} | rest


def body(schema, media_type="application/json", **rest):
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema} | rest}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def input_schema(compiled):
    return json.loads(compiled.definition)["inputSchema"]


def canonical(compiled, arguments):
    return Arguments(compiled).canonical(json.dumps(arguments).encode())


def request(compiled, arguments):
    target, headers, content = Requests(decode_plan(compiled.plan)).build(canonical(compiled, arguments))
    return SimpleNamespace(target=target, headers=headers, body=content)


def parts_of(sent):
    head = f"Content-Type: {sent.headers['content-type']}\r\n\r\n".encode()
    message = email.message_from_bytes(head + sent.body, policy=email.policy.HTTP)
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["content-type"],
            part.get_payload(decode=True),
        )
        for part in message.iter_parts()
    ]


@contextlib.contextmanager
def recorder(tls=None):
    """`replies` maps a path to (status, headers, body), or to a function of the request that gives that.

    A status of None hangs up. `seen` collects the requests. `tls` is a server's context.
    """
    state = SimpleNamespace(replies={}, seen=[])

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen = SimpleNamespace(method=self.command, target=self.path, headers=self.headers, body=content)
            state.seen.append(seen)
            reply = state.replies.get(self.path.partition("?")[0], (404, {}, b""))
            status, headers, content = reply(seen) if callable(reply) else reply
            if status is None:
                self.close_connection = True
                return
            self.send_response(status)
            for name, value in (*(headers.items() if isinstance(headers, dict) else headers),):
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        state.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
