"""The MCP software that scripts/install_test_tools.sh puts in .tools/."""

import os
import sys

from tests.support.needs import ROOT, missing

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
NODE_ENV = {"PATH": f"{ROOT}/.tools/node/bin:{os.environ['PATH']}"}
_LOOPBACK_ONLY = """
const { Server } = require("node:net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, port, ...(typeof rest[0] === "string" ? rest : ["127.0.0.1", ...rest]));
};
// With a host to look up, listening would start a tick later than its caller expects.
const dns = require("node:dns"), lookup = dns.lookup;
dns.lookup = (host, options, done) =>
  host === "127.0.0.1" ? done(null, [{ address: host, family: 4 }]) : lookup(host, options, done);
"""


def loopback_only(folder):
    """The environment in which a Node server that would listen on every interface keeps to loopback."""
    (folder / "loopback.cjs").write_text(_LOOPBACK_ONLY)
    return NODE_ENV | {"NODE_OPTIONS": f"--require {folder}/loopback.cjs"}


def installed(path):
    found = ROOT / ".tools" / path
    return str(found) if found.exists() else missing(f"Run scripts/install_test_tools.sh for .tools/{path}")


def python_with_sdk(revision):
    """The interpreter whose `mcp` package has this as its newest revision."""
    return sys.executable if revision == REVISIONS[-1] else installed(f"sdk-{revision}/bin/python")
