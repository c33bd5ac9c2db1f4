"""A model's download, from a stand-in for the hub."""

import hashlib
import json
import subprocess
import sys

import numpy as np

from tests.support.openapi import recorder

TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "shelf": 1}, "unk_token": "?"},
}
FLOAT, INT64 = 1, 7


def message(*fields):
    """Protobuf's wire form of (number, value) pairs. Numbers and lengths stay under 16,384."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128, number >> 7])

    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields
    )


def onnx_lookup(data_file):
    """An ONNX model that looks each token up in a table of 2 by 2, which lies in another file."""

    def tensor(name, kind):
        return message((1, name), (2, message((1, message((1, kind))))))

    place = message((1, b"location"), (2, data_file))
    table = message((1, 2), (1, 2), (2, FLOAT), (8, b"table"), (13, place), (14, 1))
    node = message((1, b"table"), (1, b"input_ids"), (2, b"states"), (4, b"Gather"))
    ends = (11, tensor(b"input_ids", INT64)), (12, tensor(b"states", FLOAT))
    return message((1, 8), (8, message((2, 13))), (7, message((1, node), (2, b"g"), (5, table), *ends)))


def test_external_weights_are_fetched_also_into_a_cache_that_lacks_them(tmp_path):
    files = {
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "onnx/model.onnx": onnx_lookup(b"model.onnx_data"),
    }
    script = "from retrieval_svc.embedding.download import open_model as o; print(o('a/b').embed(['shelf']))"

    def run():
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        hub.replies = {"/api/models/a/b/tree/main": (200, {}, json.dumps(listing).encode())}
        for name, content in files.items():
            headers = {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha256(content).hexdigest()}
            hub.replies[f"/a/b/resolve/main/{name}"] = 200, headers, content
        # The hub's own client would stop at this proxy.
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "ALL_PROXY": "socks5://127.0.0.1:9"}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    with recorder() as hub:
        assert "cannot load the model" in run()
        files["onnx/model.onnx_data"] = np.eye(2, dtype=np.float32).tobytes()
        assert run() == "[[0. 1.]]"
        hub.seen.clear()
        assert (run(), hub.seen) == ("[[0. 1.]]", [])
