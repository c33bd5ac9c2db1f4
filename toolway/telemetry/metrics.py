"""A process's own measurements, kept in plain lists and read out by whatever exports them.

Recording with the SDK's histogram would add about a tenth to a proxied call, and this adds almost nothing.
Labels come from the code and the config, never from a request, so their sets are bounded.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

# The upper bounds, in seconds. They start lower than the conventions suggest, as a search takes 2 ms.
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)


@dataclass(frozen=True, slots=True)
class Durations:
    name: str
    description: str
    labels: tuple[str, ...]
    # By label values: the count of each bucket, of the one above them all, and then the sum.
    series: dict[tuple[str, ...], list[float]] = field(default_factory=dict)

    def record(self, values: tuple[str, ...], seconds: float) -> None:
        cells = self.series.get(values) or self.series.setdefault(values, [0] * (len(BOUNDS) + 2))
        cells[bisect_left(BOUNDS, seconds)] += 1
        cells[-1] += seconds


@dataclass(frozen=True, slots=True)
class Reading:
    """A value that is read when it is exported, on another thread. With a label, it is one for each value."""

    name: str
    description: str
    read: Callable[[], float | Mapping[str, float]]
    label: str = ""
    # It counts up from the start of the process.
    total: bool = False

    def points(self) -> list[tuple[dict[str, str], float]]:
        found = self.read()
        if isinstance(found, Mapping):
            return [({self.label: key}, float(value)) for key, value in list(found.items())]
        return [({}, float(found))]


REGISTRY: dict[str, Durations | Reading] = {}


def durations(name: str, description: str, *labels: str) -> Durations:
    made = REGISTRY[name] = Durations(name, description, labels)
    return made


def reading(
    name: str,
    description: str,
    read: Callable[[], float | Mapping[str, float]],
    label: str = "",
    *,
    total: bool = False,
) -> None:
    REGISTRY[name] = Reading(name, description, read, label, total)


def config_version(read: Callable[[], int]) -> None:
    reading("toolway.config.version", "The config version in use.", read)
