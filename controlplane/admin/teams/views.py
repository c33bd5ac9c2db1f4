"""Cuts replies down to what an admin's scope holds."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from controlplane.admin.teams.allowed import is_within
from controlplane.api.roles import Scope
from controlplane.errors import Denied
from controlplane.state.version import KINDS
from toolway.cluster.snapshot import Snapshot
from toolway.v1.admin_pb2 import ExplainAccessResponse
from toolway.v1.knowledge_pb2 import ExplainResponse
from toolway.v1.retrieval_pb2 import SearchResponse
from toolway.v1.status_pb2 import Status

# Deciding who may use a tool takes all of these, although a team is shown none outside its scope.
_DECIDING_KINDS = ("identities", "issuers", "policies")
_WITHHELD = "An owner can see why."


def require(scope: Scope, kind: str, name: str) -> None:
    """The refusal is the same whether or not the resource exists."""
    if not (scope.covers(name) if kind == "tools" else is_within(scope, kind, name)):
        raise Denied(f"{kind}/{name[:100]} is outside your scope, which is {scope}.")


def snapshot(whole: Snapshot, scope: Scope, *, deciding: bool = True) -> Snapshot:
    """Only the scope's tools and resources. With `deciding`, every policy still applies to those tools."""
    if scope.is_everything:
        return whole
    kept = _DECIDING_KINDS if deciding else _DECIDING_KINDS[:-1]
    parts: dict[str, Any] = {
        kind: {name: each for name, each in getattr(whole, kind).items() if is_within(scope, kind, name)}
        for kind in KINDS.keys() - set(kept)
    }
    parts["catalogs"] = {name: each for name, each in whole.catalogs.items() if name in parts["backends"]}
    parts["tools"] = {name: tool for name, tool in whole.tools.items() if tool.backend in parts["backends"]}
    return dataclasses.replace(whole, **parts)


def status(whole: Status, scope: Scope) -> Status:
    """Names each field that a team gets, so that a new one is withheld."""
    if scope.is_everything:
        return whole
    cut = Status(
        version=whole.version,
        backends=[backend for backend in whole.backends if backend.name in scope],
        store=whole.store,
        control_planes=whole.control_planes,
        degraded=whole.degraded and f"the cluster is degraded. {_WITHHELD}",
        store_full=whole.store_full and _WITHHELD,
    )
    for silent in whole.silent_members:
        cut.silent_members.add(id=silent.id, role=silent.role, listen=silent.listen)
    tools = sum(backend.tools for backend in cut.backends)
    for each in whole.members:
        member = cut.members.add(
            version=each.version,
            rejection=each.rejection and _WITHHELD,
            rejected_version=each.rejected_version,
            report_time=each.report_time,
        )
        member.member.id, member.member.role = each.member.id, each.member.role
        member.member.listen, member.member.release = each.member.listen, each.member.release
        member.report.draining, member.report.index.version = each.report.draining, each.report.index.version
        if each.member.role == "retrieval":
            # `toolway explain` asks it for a tool's chain.
            member.member.address = each.member.address
            member.report.index.tools = min(each.report.index.tools, tools)
            member.report.index.embedded = min(each.report.index.embedded, tools)
        member.report.backends.extend(seen for seen in each.report.backends if seen.name in scope)
    return cut


def verdicts(answer: ExplainAccessResponse, whole: Snapshot, scope: Scope) -> ExplainAccessResponse:
    """A reason may quote the name and condition of any policy that has a say in the call."""
    wider = [name for name in whole.policies if name not in scope]
    for verdict in answer.verdicts if wider else ():
        if verdict.policy and verdict.policy not in scope:
            verb = "allows" if verdict.allowed else "stands in the way of"
            verdict.policy, verdict.reason = "", f"A policy outside your scope {verb} it."
        elif verdict.depends_on_arguments and any(name in verdict.reason for name in wider):
            verdict.reason = "A policy outside your scope looks at the arguments."
    return answer


def call(line: dict[str, Any], scope: Scope) -> dict[str, Any]:
    """A line of the call history. The reason for a denial quotes its policy."""
    if not line.get("policy") or line["policy"] in scope:
        return line
    reason = {"reason": "A rule outside your scope stands in the way."} if line["outcome"] == "denied" else {}
    return line | reason | {"policy": None}


def hits(answer: SearchResponse, scope: Scope) -> SearchResponse:
    _keep(answer.tools, lambda hit: scope.covers(hit.name))
    for hit in answer.tools:
        _keep(hit.requires, lambda step: scope.covers(step.name))
        for step in hit.requires:
            step.alternative = step.alternative if scope.covers(step.alternative) else ""
    return answer


def chain(answer: ExplainResponse, prerequisites: Iterable[str], scope: Scope) -> ExplainResponse:
    """An edge's evidence may quote the name of any of the config's `prerequisites`."""
    _keep(answer.order, scope.covers)
    _keep(answer.edges, lambda edge: scope.covers(edge.tool) and scope.covers(edge.requires))
    wider = [f'"{name}"' for name in prerequisites if name not in scope]
    for edge in answer.edges:
        if any(name in edge.evidence for name in wider):
            edge.evidence = "a prerequisite outside your scope"
    return answer


def _keep(items: Any, is_wanted: Any) -> None:
    for place in reversed(range(len(items))):
        if not is_wanted(items[place]):
            del items[place]
