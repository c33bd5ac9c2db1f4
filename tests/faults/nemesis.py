"""Seeded faults: each kind of process is killed, frozen or restarted, and then brought back."""

import itertools
import random
import signal
import time

from tests.faults.load import Load

# Frozen for longer than the others wait for it, and for less.
FREEZE_SECONDS = (0.5, 5)
FAULTS = [
    *itertools.product(("worker", "control", "retrieval", "etcd"), ("kill", "freeze")),
    ("worker", "drain"),
]


def inflict(site, kind, action, choices):
    """One fault, healed before this returns."""
    seconds = choices.choice(FREEZE_SECONDS)
    if kind == "etcd":
        member = site.etcd.leader() if choices.random() < 0.5 else choices.randrange(3)
        harm, heal = (
            (site.etcd.kill, site.etcd.start) if action == "kill" else (site.etcd.freeze, site.etcd.thaw)
        )
        harm(member)
        time.sleep(seconds)
        heal(member)
        return
    port, process = choices.choice(list(getattr(site.cluster, f"{kind}s").items()))
    if action == "freeze":
        process.send(signal.SIGSTOP)
        time.sleep(seconds)
        process.send(signal.SIGCONT)
    else:
        process.kill() if action == "kill" else process.stop()
        getattr(site.cluster, f"start_{kind}")(port)


def run_faults(site, seed, count, faults=FAULTS, until=lambda history: False):
    """The history of `count` faults under load. Every fault comes once before any comes again."""
    choices = random.Random(seed)
    rounds = (choices.sample(faults, len(faults)) for _ in itertools.count())
    with Load(site, seed) as load:
        load.await_progress()
        for kind, action in itertools.islice(itertools.chain.from_iterable(rounds), count):
            inflict(site, kind, action, choices)
            site.settle()
            load.await_progress()
            load.history.runs = list(site.backend.tallied)
            if until(load.history):
                break
    load.history.stored = site.toolsets()
    return load.history
