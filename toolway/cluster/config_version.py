"""The version of a config: `<store id>/<number>`."""


class ConfigVersion(str):
    """It is text, because it travels as text. An empty or malformed one has no store and the number 0."""

    __slots__ = ()

    @classmethod
    def of(cls, store: str, number: int) -> "ConfigVersion":
        return cls(f"{store}/{number}")

    @property
    def store(self) -> str:
        """Changes when the store is restored, since its numbers may then repeat."""
        return self._parts()[0]

    @property
    def number(self) -> int:
        return self._parts()[1]

    def is_behind(self, other: str) -> bool:
        """Whether this is older than `other`, or comes from another store."""
        other = ConfigVersion(other)
        return self.store != other.store or self.number < other.number

    def _parts(self) -> tuple[str, int]:
        store, _, number = self.rpartition("/")
        # A number has 64 bits, and so at most 20 digits.
        return (store, int(number)) if store and number.isdecimal() and len(number) <= 20 else ("", 0)
