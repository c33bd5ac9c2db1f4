"""Who may see and call what. List, search, describe, call and explain all ask this one package."""

from toolway.policy.access import Access, Rights
from toolway.policy.checks import check, check_config, idle_exclusions, warnings
from toolway.policy.coverage import rule_changes
from toolway.policy.reports import caller_named, changes, explain
from toolway.policy.rules import Decision

__all__ = [
    "Access",
    "Decision",
    "Rights",
    "caller_named",
    "changes",
    "check",
    "check_config",
    "explain",
    "idle_exclusions",
    "rule_changes",
    "warnings",
]
