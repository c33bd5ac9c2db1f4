"""Who may see and call what. List, search, describe, call and explain all ask this one package."""

from toolway.policy.access import Access, Rights
from toolway.policy.checks import check, check_config, warnings
from toolway.policy.reports import changes, explain
from toolway.policy.rules import Decision

__all__ = ["Access", "Decision", "Rights", "changes", "check", "check_config", "explain", "warnings"]
