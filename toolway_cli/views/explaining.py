"""Explanations: the control plane knows the policies, and the retrieval service the chains and scores."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from toolway import numbers
from toolway.errors import UserError
from toolway.net import rpc
from toolway.options import Tls
from toolway.v1.admin_pb2 import (
    ExplainAccessRequest,
    ExplainAccessResponse,
    GetToolRequest,
    ToolInfo,
    Verdict,
)
from toolway.v1.knowledge_pb2 import ExplainRequest, ExplainResponse
from toolway.v1.retrieval_pb2 import Hit, SearchRequest, SearchResponse
from toolway.v1.retrieval_pb2_grpc import RetrievalStub
from toolway_cli import admin, output
from toolway_cli.admin import EXITS, READ_SECONDS, AdminClient
from toolway_cli.client import call_arguments, caller
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import CallerFlags, Target

# isort: split
import grpc

BARE_SUBJECTS = ("anonymous", "authenticated")


@dataclass
class ExplainArguments:
    tool: str
    arguments: list[str]
    subject: str | None
    groups: list[str]
    claims: list[str]
    from_scratch: bool


@dataclass
class Answer:
    tool: ToolInfo
    access: ExplainAccessResponse
    # An `ExplainResponse`, or the reason that there is none.
    chain: Any


async def ask(
    api: AdminClient, question: ExplainArguments, who: CallerFlags, retrieval: str | None, tls: Tls
) -> Answer:
    subject = question.subject or ""
    if subject and ":" not in subject and subject not in BARE_SUBJECTS:
        subject = f"identity:{subject}"
    tool: ToolInfo = await api.call("GetTool", GetToolRequest(name=question.tool, subject=subject))
    request = ExplainAccessRequest(tool=tool.name, subject=subject, groups=question.groups)
    request.claims.update(json.loads(numbers.encode(call_arguments.parse(question.claims, dict))))
    if question.arguments:
        schema = json.loads(tool.definition).get("inputSchema")
        request.arguments = numbers.encode(call_arguments.parse(question.arguments, lambda: schema)).decode()
    access = await api.call("Explain", request)
    if tool.personal:
        return Answer(tool, access, ExplainResponse(tool=tool.name))
    members = [status.member for status in (await api.status()).members]
    retrieval = retrieval or next((member.address for member in members if member.role == "retrieval"), None)
    asked = ExplainRequest(tool=tool.name, from_scratch=question.from_scratch)
    return Answer(tool, access, await _chain(asked, who, retrieval, tls))


async def _chain(request: ExplainRequest, who: CallerFlags, retrieval: str | None, tls: Tls) -> Any:
    if not retrieval:
        return "no retrieval service is connected."
    try:
        key = caller.resolve(who).key or ""
        async with rpc.channel(retrieval, tls) as channel:
            return await RetrievalStub(channel).Explain(
                request, metadata=rpc.bearer(key), timeout=READ_SECONDS
            )
    except UserError as error:
        return str(error)
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.NOT_FOUND):
            return "it takes a caller who may use the tool. Give --key or --as."
        return f"{retrieval}: {error.details()}"


def show(answer: Answer, as_json: bool) -> None:
    missing = isinstance(answer.chain, str)
    if as_json:
        chain = None if missing else output.as_dict(answer.chain, complete=True)
        output.say_json(output.as_dict(answer.access, complete=True) | {"chain": chain})
    else:
        tool = answer.tool
        hints = [
            hint.replace("_", "-")
            for hint in ("read_only", "destructive", "idempotent")
            if getattr(tool, hint)
        ]
        output.say(
            f"{tool.name}  {tool.method.upper()} {tool.path}".rstrip()
            + (f"  ({', '.join(hints)})" if hints else "")
        )
        output.say(f"{tool.description}\n")
        if answer.access.verdicts:
            rows = [
                (each.subject, _outcome(each), each.policy or "-", each.reason)
                for each in answer.access.verdicts
            ]
            output.table(("subject", "call", "policy", "why"), rows, cut=False)
        else:
            output.say("No policy lets anyone use it.")
        if answer.access.unavailable:
            output.say(f"\nProblem: backend {tool.backend}: {answer.access.unavailable}")
        if not missing:
            from rich.console import Console

            from toolway_cli.views.chain_view import chain_tree

            output.say()
            Console().print(chain_tree(answer.chain))
    if missing:
        output.note(f"The chain is not shown: {answer.chain}")


def _scores(flags: CallerFlags, request: SearchRequest) -> SearchResponse:
    who = caller.resolve(flags)
    if who.retrieval is None:
        raise UserError("--explain needs the retrieval service of a local `toolway up`.")
    if who.key:
        # The control plane adds the caller's personal tools. It takes an identity's key, and no JWT.
        try:
            target = Target(data_dir=flags.data_dir)
            found: SearchResponse = admin.run(target, lambda api: api.call("ExplainSearch", request), who.key)
            return found
        except Failure as failure:
            if failure.code is not Exit.DENIED:
                raise

    async def ask_retrieval(address: str) -> SearchResponse:
        async with rpc.channel(address, Tls()) as channel:
            key = rpc.bearer(who.key or "")
            return await RetrievalStub(channel).Search(request, metadata=key, timeout=READ_SECONDS)

    try:
        return asyncio.run(ask_retrieval(who.retrieval))
    except grpc.aio.AioRpcError as error:
        raise Failure(f"{who.retrieval}: {error.details()}", EXITS.get(error.code(), Exit.FAILED)) from None


def show_scores(who: CallerFlags, search: dict[str, Any], as_json: bool) -> None:
    """`toolway search --explain`."""
    found = _scores(who, SearchRequest(explain=True, **search))
    if as_json:
        output.say_json(output.as_dict(found, complete=True))
    else:
        rows = [
            (hit.name, f"{hit.score:.3f}", ",".join(hit.explanation.terms), _features(hit))
            for hit in found.tools
        ]
        output.table(("tool", "score", "shared words", "strongest features"), rows)
        if found.doubt:
            output.note(found.doubt)


def _features(hit: Hit) -> str:
    if not hit.HasField("explanation"):
        return "a prerequisite"
    strongest = sorted(hit.explanation.features.items(), key=lambda feature: -abs(feature[1]))
    return (
        "exact name" if hit.explanation.exact_name else ", ".join(f"{n} {w:+.1f}" for n, w in strongest[:3])
    )


def _outcome(verdict: Verdict) -> str:
    outcome = "allowed" if verdict.allowed else "refused" if verdict.visible else "hidden"
    return outcome + (", by its arguments" if verdict.depends_on_arguments else "")
