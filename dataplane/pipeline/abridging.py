"""Works out what a model gets of a result that may be over its budget, without holding up other calls."""

from dataplane.held import replies
from dataplane.held.contents import Contents
from dataplane.pipeline import offload
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import Result

# A result up to this size, with up to this many values, takes 40 ms at worst. It stays on the event loop.
MAX_INLINE_BYTES, MAX_INLINE_VALUES = 8 << 20, 200_000


async def abridge(
    subject: str, result: Result, budget: int, held_id: str | None, ways: replies.Ways
) -> tuple[Result, bytes] | None:
    """The reply in place of `result`, and the text that offsets count in. None if the result fits."""
    job = Result(result.body, notes=result.notes), budget, held_id
    if not offload.is_large(result.data, MAX_INLINE_BYTES, MAX_INLINE_VALUES):
        outcome = _abridge(*job, ways)
    else:
        try:
            outcome = await offload.run(subject, _abridge, *job, ways, size=len(result.body))
        except offload.TooMuchWork:
            # The call has run, so its result must not be lost for the sake of an outline.
            outcome = _abridge(*job, ways._replace(outlined=False))
    if outcome is None:
        return None
    reply, text = outcome
    return reply, result.body.text if isinstance(result.body, JsonReply) and not text else text


def _abridge(
    result: Result, budget: int, held_id: str | None, ways: replies.Ways
) -> tuple[Result, bytes] | None:
    """A text that the caller has already is left out, so that a helper need not send it back."""
    contents = Contents(result.body)
    if not contents.is_complete or contents.fits(replies.room_in(budget, result)):
        return None
    text = replies.paged_text(contents, budget)
    is_known = isinstance(result.body, JsonReply) and text is result.body.text
    return replies.abridged(result, contents, budget, held_id, ways), b"" if is_known else text
