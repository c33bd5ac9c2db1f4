"""The steps of a tool call, and their order."""

from functools import partial

from dataplane.held.store import ResultStore
from dataplane.pipeline.approvals.control import Approvals
from dataplane.pipeline.invocation import StepChooser
from dataplane.pipeline.steps import (
    approval,
    arguments,
    budget,
    guards,
    limits,
    policy,
    select,
    unknown_fields,
)


def in_order(store: ResultStore, approvals: Approvals) -> list[StepChooser]:
    return [
        # Guards come first, so that every later step checks, sees and records only what they let through.
        guards.on_arguments,
        # The arguments become canonical next, so that a policy's condition sees exactly what will be sent.
        arguments.choose,
        policy.choose,
        # The request may move to the worker with its backend session, so nothing is counted before this.
        lambda route: route.backend.locate,
        limits.choose,
        # Nothing comes between an approval and the backend, which has a queue and a deadline of its own.
        partial(approval.before, guards.around_backend, approvals),
        *_on_results(store),
    ]


def after_a_task(store: ResultStore) -> list[StepChooser]:
    """The steps that the result of a task passes when its client reads it."""
    return [guards.around_backend, *_on_results(store)]


def _on_results(store: ResultStore) -> list[StepChooser]:
    return [
        unknown_fields.choose,
        select.choose,
        # The budget comes last, so that what is held has passed every other step.
        partial(budget.choose, store),
    ]
