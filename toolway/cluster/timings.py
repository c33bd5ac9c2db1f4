"""How long the parts of a cluster wait for each other, in seconds. A test passes shorter times."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timings:
    # A control plane waits this long for its store. An etcd that starts at the same time is up well before.
    store_wait: float = 20
    # How long a call to etcd keeps trying. It covers an election, which takes one to three seconds.
    store_deadline: float = 6
    # How long a dead control plane's members stay listed. It outlasts a move to another member of etcd.
    lease: int = 4
    # The members of a plane that vanished stay listed this long. After a stall of the store it is soon back.
    vanish: float = 1.5
    # The first and the later pauses between looks for unused blobs. The first waits until the start is over.
    collection: tuple[float, float] = (10, 300)
    # An idle stream carries an empty message this often, which tells the member that its plane is not frozen.
    beat: float = 1
    # A member reports this often.
    report: float = 2
    # After this much silence a member takes its control plane for frozen or unreachable.
    # The wait doubles, up to the second value, for as long as no stream delivers the config.
    silence: tuple[float, float] = (3, 30)
    # How long a member stays with a control plane that has lost its store, and so hears of no revocation.
    # Even a single address may lead to another. The stay doubles, up to the second value, while all have.
    cut_off: tuple[float, float] = (1, 8)


TIMINGS = Timings()
