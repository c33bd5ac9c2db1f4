"""`toolway demo`: a tea shop's REST API and its support desk's MCP server, both bundled."""

import contextlib
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from toolway_cli.demo import shop

HERE = Path(__file__).parent
HINTS = """Or try it from another terminal:

  toolway search "give a customer their money back"
  toolway call shop__listOrders status=delivered
  toolway call shop__refundOrder orderId=ord_1001 body.reason=damaged
  toolway call support__search_handbook query=refund
  toolway explain shop__shipOrder
  toolway status

Ctrl-C stops it."""


@contextlib.contextmanager
def backends() -> Iterator[Path]:
    """Serve the shop, and give a config file that mounts it and the support desk."""
    token = secrets.token_hex(16)
    with shop.serve(token) as url, tempfile.TemporaryDirectory() as folder:
        rest = {
            "name": "shop",
            "openapi": str(HERE / "shop.yaml"),
            "urls": [url],
            "credential": {"bearer": {"value": token}},
            "trust_hints": True,
        }
        mcp = {
            "name": "support",
            "command": [sys.executable, "-I", str(HERE / "support.py")],
            "isolation": "shared",
            "trust_hints": True,
        }
        file = Path(folder, "demo.json")
        file.write_text(json.dumps({"backends": [rest, mcp]}))
        # It is complete: `up` need not wait for it to come to rest.
        os.utime(file, (0, 0))
        yield file
