"""Runs the guards of one call on each of its payloads, and collects what they found."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.errors import INVALID_PARAMS, BackendError, Refused, RpcError
from dataplane.guards.rule import ARGUMENTS, BLOCK, FLAG, RESULTS, Rule, in_words
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import Result, shape_of
from toolway.guards.scanner import Form
from toolway.identity import Caller

# A checker's reason goes to the model, so a longer one is cut.
MAX_REASON_CHARACTERS = 500
# A call may send any number of messages. Its audit line names this many findings.
MAX_FINDINGS = 16
BLOCKED_DEFINITION = "A guard blocks this tool for what its definition holds. Nothing ran."


class Blocked(Refused):
    """`reason` is for the audit log. Unlike the message, it holds none of a checker's words."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason} {advice}".rstrip())
        self.reason = reason


class Withheld(Exception):
    """A guard blocked what came of a call. It is no `Refused`, which would say that nothing was sent."""

    def __init__(self, blocked: Blocked) -> None:
        super().__init__(str(blocked))
        self.reason = blocked.reason


class Inspection(msgspec.Struct, eq=False):
    """Each method gives back its payload as it may go on, or raises `Blocked`."""

    rules: Sequence[Rule]
    caller: Caller
    # The tool, prompt or resource, as the audit log names it.
    name: str
    # For the audit log. Each is a sentence that says what a guard did.
    findings: tuple[str, ...] = ()
    # The same for the model, where something was changed.
    notes: tuple[str, ...] = ()

    def surely_passes(self, part: str, json: bytes) -> bool:
        """The quick test, which spares most payloads a coroutine."""
        for rule in self.rules:  # noqa: SIM110 (a generator would slow every call)
            if part in rule.inspects and not rule.surely_passes(json):
                return False
        return True

    async def arguments(self, json: bytes) -> bytes:
        return await self._inspect(ARGUMENTS, "arguments", json, Form.DATA)

    async def unchanged(self, params: Params) -> None:
        """For arguments that would mean something else if they were masked."""
        if params and await self.arguments(json := encode(params)) is not json:
            raise Blocked(f"{self.findings[-1]} This request cannot be sent in that form, so nothing ran.")

    async def answers(self, params: Params) -> Params:
        """The params of a request, which may be the retry that answers a backend's questions."""
        if "inputResponses" not in params:
            return params
        answers = read(params["inputResponses"], dict[str, dict[str, Raw]] | None, "inputResponses") or {}
        inspected = {key: await self.params(ARGUMENTS, "answer", answer) for key, answer in answers.items()}
        return params | {"inputResponses": inspected}

    async def outcome(self, sending: Awaitable[Result]) -> Result:
        """The result or the error of a request to a backend."""
        try:
            result = await sending
        except (RpcError, BackendError) as error:
            raise await self.error(error) from None
        return await self.result(result)

    async def asking(self, ask: Callable[[Params], Awaitable[Any]], question: Params) -> Any:
        """A backend's question and its answer. The backend gets an error if either is blocked."""
        try:
            answer = await ask(await self.params(RESULTS, "question", question))
            return await self.params(ARGUMENTS, "answer", read(answer, dict[str, Any], "answer"))
        except Blocked as blocked:
            raise RpcError(INVALID_PARAMS, blocked.reason) from None

    async def result(self, result: Result, part: str = RESULTS) -> Result:
        if not self.surely_passes(part, bytes(result.data)):
            result = await self._closely(result, part)
        if result.notes:
            notes = (await self.params(part, "notes", {"notes": result.notes})).get("notes", ())
            result = msgspec.structs.replace(result, notes=_from_checker(notes, tuple[str, ...]))
        return result

    async def _closely(self, result: Result, part: str) -> Result:
        reply = result.body
        # A checker is promised the whole result.
        if isinstance(reply, JsonReply) and not any(rule.checker for rule in self.rules):
            value = await self._inspect(part, "result", reply.value, Form.DATA)
            return result if value is reply.value else result.replaced(JsonReply(value, value, reply.blocks))
        if result.shape is None:
            # This raises for what is not valid MCP, which the scanner could not take apart.
            shape_of(reply)
        inspected = await self._inspect(part, "result", json := bytes(reply), Form.MESSAGE)
        return result if inspected is json else result.replaced(inspected)

    async def error(self, error: RpcError | BackendError) -> RpcError | BackendError:
        data = error.data if isinstance(error, RpcError) else None
        asked = {"message": str(error), "data": data}
        if (fields := await self.params(RESULTS, "error", asked)) is asked:
            return error
        message = _from_checker(fields.get("message", ""), str)
        if isinstance(error, BackendError):
            return BackendError(message, sent=error.sent, kind=error.kind)
        return RpcError(error.code, message, None if data is None else fields.get("data"))

    async def params(self, part: str, kind: str, params: Params) -> Params:
        """`kind` says what the message is, such as `question`."""
        json = encode(params)
        inspected = await self._inspect(part, kind, json, Form.MESSAGE)
        return params if inspected is json else read(inspected, dict[str, Raw])

    def concealed(self, json: bytes, form: Form) -> bytes:
        """For the audit log, which gets nothing that any guard looks for, whatever that guard does."""
        for rule in self.rules:
            json = rule.scanner.mask(json, form).json if rule.scanner else json
        return json

    async def _inspect(self, part: str, kind: str, json: bytes, form: Form) -> bytes:
        for rule in self.rules:
            if part not in rule.inspects:
                continue
            if rule.checker:
                json = await self._check(rule, part, kind, json)
                continue
            try:
                masked = await rule.mask(self.caller.subject, json, form)
            except Refused as fault:
                why = f"it could not be inspected, since {fault}"
                raise self._blocked(rule, kind, why, "Use less data at a time.") from None
            if not masked.found:
                continue
            found = in_words(masked.found)
            if rule.action == BLOCK:
                raise self._blocked(rule, kind, f"it found {found}")
            if rule.action == FLAG:
                self._record(f"The guard {rule.name} flagged {found} in the {kind}.")
            else:
                json = masked.json
                advice = "" if part == ARGUMENTS else "Never write a mask back as if it were the value."
                self._record(f"The guard {rule.name} masked {found} in the {kind}.", advice)
        return json

    async def _check(self, rule: Rule, part: str, kind: str, json: bytes) -> bytes:
        from dataplane.guards.checker import CheckerFailed

        assert rule.checker
        who = {"subject": self.caller.subject, "groups": sorted(self.caller.groups)}
        what = {"name": self.name, "inspect": part, "kind": kind, "value": Raw(json)}
        try:
            verdict = await rule.checker.ask({"guard": rule.name} | who | what)
        except CheckerFailed as failure:
            raise self._blocked(rule, kind, f"its checker failed, since {failure}") from None
        said = f"The checker says: {verdict.reason[:MAX_REASON_CHARACTERS]}" if verdict.reason else ""
        if verdict.action == "refuse":
            raise self._blocked(rule, kind, "its checker refused", said)
        if verdict.action == "allow":
            return json
        self._record(f"The guard {rule.name} replaced the {kind}.", said)
        return bytes(verdict.value)

    def _blocked(self, rule: Rule, kind: str, why: str, advice: str = "") -> Blocked:
        self._record(finding := f"The guard {rule.name} blocked the {kind}: {why}.")
        return Blocked(f"{finding} {_WHETHER_IT_RAN.get(kind, '')}".rstrip(), advice)

    def _record(self, finding: str, advice: str | None = None) -> None:
        """With `advice`, which may be empty, the model is told too."""
        if finding not in self.findings and len(self.findings) < MAX_FINDINGS:
            self.findings += (finding,)
            self.notes += () if advice is None else (f"{finding} {advice}".rstrip(),)


_RAN = "The call ran, so do not repeat it if it changes anything."
_WHETHER_IT_RAN = {
    "arguments": "Nothing ran.",
    "result": _RAN,
    "notes": _RAN,
    "error": "The call failed, but may have run.",
}


def _from_checker(value: object, kind: object) -> Any:
    try:
        return read(value, kind)
    except RpcError:
        raise BackendError("A guard's checker gave a replacement of the wrong form", sent=True) from None
