"""The patterns behind `find: [secrets]`.

Nearly all are read from the Kingfisher package, which keeps up with the formats of some hundreds of services.
Only its patterns are used. They run on RE2 here, and no secret is ever tried against its service.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import re2

from toolway.guards.detectors import Detector, Span, re2_options


class SecretRule(NamedTuple):
    pattern: str
    # The group that holds the secret. With 0 it is the first that matched, or else the whole match.
    group: int = 0
    # In bits for each character. A value with less is a word or a placeholder.
    least_entropy: float = 0


# A token of no known format is told by its name. A bare `token` counts, and `next_page_token` does not.
_NAME = (
    r"(?:(?:\A|[^\w-])token|(?:access|refresh|auth|api|session|registration|private|bot)[_-]?token"
    r"|secret|(?:secret[_-]?access|secret|api|private)[_-]?key)"
)
_ASSIGNED = r"""["']? *[:=] *["']?"""
# Services change the length and alphabet of their keys more often than the prefix.
_PREFIXED = (
    r"(?:AKIA|ASIA)[0-9A-Z]{16}\b|sk-(?:proj|svcacct|admin|ant)-[\w-]{20,}|(?:sk-|gh[opsur]_)[0-9A-Za-z]{30,}"
    r"|github_pat_\w{30,}|xox[abeprs]-\d+-[0-9A-Za-z-]{16,}"
)
_OWN_RULES = (
    SecretRule(rf"\b({_PREFIXED})", least_entropy=2.5),
    SecretRule(rf"(?i){_NAME}{_ASSIGNED}([\w+/~-][\w+/.~-]{{19,}}=*)", least_entropy=3.3),
    SecretRule(r"""(?i)passw(?:or)?d["']? *[:=] *["']([^\s"']{8,})["']""", least_entropy=2.5),
    # An environment variable, whose value needs no quotes.
    SecretRule(r"""PASSW(?:OR)?D(?:=|: )([^\s"'`,(){}\[\]<>]{8,})""", least_entropy=2.5),
    SecretRule(r"(?i)bearer ([\w+/.~-]{20,}=*)", least_entropy=3.3),
    SecretRule(rf"(?i)authorization{_ASSIGNED}(?:basic|token) ([\w+/.~-]{{16,}}=*)", least_entropy=3.3),
)
# A few rules start with common characters, and would cost the sieve more than all the others together.
# It looks only for a rare part of each. A rule that no longer has its part is sifted whole.
_RARE_PARTS = {
    r""":(?P<password>[^/@\s'"\x60]{1,256})@""": r""":[^/@\s'"\x60]+@""",
    r"([A-Za-z0-9+/]{86}==)": r"(?:[A-Za-z0-9+/]{16}){5}==",
    r"\d{15,16}(\||%)[0-9a-z\-_]{27,40}": r"\d{4}[|%][\w-]{27}",
    r"![A-Za-z0-9._-]{80,260}": r"![A-Za-z0-9._-]{80}",
    r"\.webhook\.office\.com": r"(?i)\.webhook\.office\.com",
    r"@(?:gems.contribsys.com|enterprise.contribsys.com)": r"(?i)contribsys",
}
# A variable, a template or stars in the place of a secret, or a value that is only words.
_PLACEHOLDER = re2.compile(
    r"\$\{?[A-Za-z_]+\}?|[{<%*\[].*[}>%*\]]|(?:[A-Z]?[a-z]+[_./-]?)+|[A-Z]+(?:_[A-Z]+)+"
)


@functools.cache
def load() -> tuple[SecretRule, ...]:
    """Takes a few seconds, in which other threads can run."""
    from kingfisher_sdk import Rules

    catalog = Rules(cache=False)
    rules = list(_OWN_RULES)
    for entry in catalog.metadata():
        rule = catalog.detail(entry["id"])
        # The others only support another rule, or hold for certain file names.
        if rule["visible"] and not rule["path"]:
            with contextlib.suppress(re2.error):
                re2.compile(pattern := rule["pattern"].removeprefix("(?x)"), re2_options())
                entropy = max(rule["min_entropy"], _least_entropy(rule["betterleaks_filter"]))
                rules.append(SecretRule(pattern, rule["betterleaks_secret_group"] or 0, entropy))
    return tuple(rules)


def _least_entropy(dismissal: Any) -> float:
    """A rule's filter is a tree of reasons to dismiss a match, of which `entropy(secret) < n` is one."""
    match dismissal:
        case {"operator": "||", "left": left, "right": right}:
            return max(_least_entropy(left), _least_entropy(right))
        case {"operator": "<" | "<=", "left": {"callee": {"value": "entropy"}}, "right": {"value": least}}:
            return float(least)
    return 0


@functools.cache
def detector(rule: SecretRule) -> Detector:
    compiled = functools.cache(lambda: re2.compile(rule.pattern, re2_options()))

    def spans(text: str) -> Iterator[Span]:
        for found in compiled().finditer(text):
            group = rule.group or next((at for at, part in enumerate(found.groups(), 1) if part), 0)
            secret = found.group(group)
            if secret and _entropy(secret) >= rule.least_entropy and not _PLACEHOLDER.fullmatch(secret):
                yield found.span(group)

    rough = next((rough for part, rough in _RARE_PARTS.items() if part in rule.pattern), rule.pattern)
    return Detector("secret", rough, spans)


def _entropy(text: str) -> float:
    return -sum(count / len(text) * math.log2(count / len(text)) for count in Counter(text).values())
