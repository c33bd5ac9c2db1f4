"""A long run of the fault test.

python -m benchmarks.faults [FAULTS] [SEED]
"""

import sys
from collections import Counter

from tests.faults.history import broken_promises
from tests.faults.load import Site
from tests.faults.nemesis import run_faults


def main(count: int = 108, seed: int = 1) -> None:
    with Site() as site:
        history = run_faults(site, seed, count)
    broken = list(broken_promises(history))
    said = (
        one if isinstance(one, str) else str(one.get("error") or one["result"]) for one in history.failures
    )
    print(f"{count} faults, seed {seed}: {len(history.calls):,} calls, {len(history.acknowledged):,} writes")
    for failure, times in Counter(said).most_common():
        print(f"{times:6,} failed: {failure}")
    print("\n".join(broken) or "Every promise held.")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
