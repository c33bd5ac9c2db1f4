"""One guard, compiled."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from toolway.guards import secret_rules
from toolway.guards.detectors import SECRETS
from toolway.guards.scanner import FIELD, Form, Masked, Scanner, Wanted
from toolway.policy.patterns import Patterns
from toolway.v1.oversight_pb2 import Guard

if TYPE_CHECKING:
    from dataplane.guards.checker import Checker

ARGUMENTS, RESULTS, DEFINITIONS = "arguments", "results", "definitions"
MASK, BLOCK, FLAG = "mask", "block", "flag"
# The sieve reads this much in about 10 ms. A larger payload goes to a helper process.
MAX_SIFTED_BYTES = 2 << 20
# So does one of this size after a hit, since masking it can take as long.
MAX_MASKED_BYTES = 64 << 10

# Runs a function in a helper process, as `pipeline.offload.run` does.
Offload = Callable[..., Awaitable[Masked]]

_NOUNS = {
    "email": "email address",
    "card": "card number",
    "iban": "IBAN",
    "phone": "phone number",
    "ssn": "social security number",
    "invisible": "invisible text",
    "pattern": "pattern match",
}


class Rule:
    def __init__(self, guard: Guard, offload: Offload) -> None:
        """Takes seconds for the first guard that looks for secrets, so it is built in a thread."""
        self.guard, self.name, self._offload = guard, guard.name, offload
        self.action = guard.action or MASK
        self.inspects = frozenset(guard.inspect)
        self.subjects = frozenset(guard.subjects)
        self.tools = Patterns(guard.tools or ["*"], loose=True)
        self.scanner: Scanner | None = None
        self.checker: Checker | None = None
        if guard.url:
            # Most gateways have no checker, and need not load an HTTP client.
            from dataplane.guards import checker

            self.checker = checker.Checker(guard)
        else:
            secrets = secret_rules.load() if SECRETS in guard.find else ()
            self.scanner = Scanner(
                Wanted(tuple(guard.find), tuple(guard.patterns), tuple(guard.fields), secrets)
            )

    @property
    def rank(self) -> tuple[int, str]:
        """A mask must not hide anything from a guard that blocks or flags. A checker gets masked text."""
        return 3 if self.checker else (BLOCK, FLAG, MASK).index(self.action), self.name

    def surely_passes(self, json: bytes) -> bool:
        return bool(self.scanner and len(json) <= MAX_SIFTED_BYTES and not self.scanner.sieve.hits(json))

    async def mask(self, subject: str, json: bytes, form: Form) -> Masked:
        assert self.scanner
        if len(json) <= MAX_MASKED_BYTES:
            return self.scanner.mask(json, form)
        if self.surely_passes(json):
            return Masked(json, {})
        return await self._offload(subject, Scanner.mask, self.scanner, json, form, size=len(json))


def in_words(found: dict[str, int]) -> str:
    """Such as "2 email addresses, the field salary"."""

    def counted(kind: str, count: int) -> str:
        if kind.startswith(f"{FIELD} "):
            return f"the {kind}"
        noun = _NOUNS.get(kind, kind)
        return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"

    return ", ".join(counted(kind, count) for kind, count in sorted(found.items()))
