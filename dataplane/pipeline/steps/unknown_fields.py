"""Tells the model of fields in a REST call's body that the tool's schema lacks."""

from dataplane.pipeline.invocation import Invocation, Route, Step
from toolway.catalog.plan import BODY


def choose(route: Route) -> Step | None:
    fields = route.mount.prepared(route.tool).arguments.fields if route.mount else None
    if fields is None:
        return None

    def note_unknown_fields(invocation: Invocation) -> None:
        arguments, large = invocation.arguments, invocation.large
        if note := fields.note(arguments.get(BODY)) if arguments else large and large.note:
            invocation.result = invocation.result.noted(note)

    return note_unknown_fields
