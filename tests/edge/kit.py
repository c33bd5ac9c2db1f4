"""Edge workers beside a `Cluster` or a `Gateway`."""

from tests.support.gateway import TOOLWAY, Process, free_port

AT_LAB = {"workers": {"site": "lab"}, "relay": True}


def worker_token(centre, site="lab"):
    made = centre.run("worker-tokens", "create", site, "--label", f"site={site}")
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


def edge_worker(centre, token, *flags, control=None, prefix=()):
    """It has none of the centre's tokens. `port` is where it serves MCP itself."""
    port = free_port()
    places = ["--listen", f"127.0.0.1:{port}", "--control", control or centre.control]
    command = [*prefix, *TOOLWAY, "worker", "--allow-commands", *places, *flags]
    process = Process(command, centre.folder, {"TOOLWAY_CLUSTER_TOKEN": token})
    process.port = port
    return process


def wait_for_links(edge, count=1):
    edge.expect(lambda: edge.output().count("Linked to the central worker") >= count, "its links")
