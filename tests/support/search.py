"""A small catalog to search, the real embedding model, and a scripted OpenAI-compatible endpoint."""

import functools
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from retrieval_svc.embedding.download import open_model
from tests.support import snapshots
from tests.support.needs import missing
from toolway.errors import UserError


def tool(name, description, **arguments):
    schema = {"type": "object", "properties": arguments}
    return snapshots.tool(
        name, definition=json.dumps({"description": description, "inputSchema": schema}).encode()
    )


TOOLS = [
    tool("weather__get_forecast", "Gives the forecast for a city.", city={"type": "string"}),
    tool("weather__list_alerts", "Lists storm warnings in a region."),
    tool("billing__createInvoice", "Makes an invoice for a customer."),
    tool("billing__deleteInvoice", "Removes a draft invoice."),
    tool("billing__listInvoices", "Gives all invoices."),
    tool("billing__refund", "Returns a payment to the customer."),
    tool("mail__send_message", "Sends an email."),
    tool("mail__search", "Finds old messages by sender."),
    tool("media__convert", "Changes a picture's format.", to={"enum": ["webp", "avif"]}),
    tool("garage__book_repair", "Books a mechanic for an automobile."),
    tool("rail__chaxun", "查询两个车站之间的火车票"),
    tool("rail__raspisanie", "Расписание поездов на станции"),
    tool("rail__samay", "रेलगाड़ी का किराया बताता है"),
]
_NOUNS = "ledger sensor router volume ticket poster anchor pillow walnut carpet bridge lantern saddle".split()  # noqa: SIM905


def fillers(count):
    """Enough of these make a search ask the engines, instead of scoring every tool."""
    names = [(_NOUNS[n % len(_NOUNS)], n) for n in range(count)]
    return [tool(f"filler-{n % 7}__inspect_{noun}_{n}", f"Inspects {noun} {n}.") for noun, n in names]


@functools.cache
def real_model():
    try:
        return open_model()
    except UserError as error:
        return missing(str(error))


class Endpoint:
    """Embeds a text as the bag of its words, with "car" the same as "automobile".

    `texts` has all that it embedded. It fails while `status` is no 200, and hangs while `open` is clear.
    Chat requests go to `answer`.
    """

    def __init__(self, answer=None):
        self.texts, self.keys, self.status, self.width, self.answer = [], set(), 200, 256, answer
        self.open = threading.Event()
        self.open.set()
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                endpoint.keys.add(self.headers["authorization"])
                endpoint.open.wait()
                status = endpoint.status
                body = json.dumps(endpoint.reply(self.path, request) if status == 200 else {}).encode()
                self.send_response(status)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()

    def reply(self, path, request):
        if path == "/v1/chat/completions":
            return {"choices": [{"message": {"content": self.answer(request["messages"][-1]["content"])}}]}
        self.texts += request["input"]
        rows = [
            {"index": at, "embedding": self._vector(text, request["model"])}
            for at, text in enumerate(request["input"])
        ]
        return {"data": rows[::-1]}

    def _vector(self, text, model):
        vector = [0] * self.width
        for word in re.findall(r"[^\W\d]+", text.lower().replace("automobile", "car")):
            vector[zlib.crc32(f"{model} {word}".encode()) % self.width] += 1
        return vector
