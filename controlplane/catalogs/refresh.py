"""One attempt to refresh a backend: fetch its document or have a worker list its tools, and mount that."""

import logging
import random

import anyio

from controlplane.catalogs.mounts import Misspelt, Mounts, fetch_document
from controlplane.cluster.publisher import MemberStream, Publisher
from controlplane.errors import Aborted
from controlplane.state import secret_fields
from controlplane.state.repository import Repository
from controlplane.store import Unavailable
from toolway.audit import Audit
from toolway.cluster.problems import BackendFailure
from toolway.cluster.subscriber import DISCOVERY_SECONDS
from toolway.errors import UserError
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_DOCUMENT
from toolway.v1.stored_pb2 import RefreshOutcome

log = logging.getLogger(__name__)

# How long an attempt waits for a worker to take up the backend. Then it gives its turn to another.
WORKER_SECONDS = 0.5
# Bounds what one failure adds to the store and to every status.
MAX_ERROR_CHARACTERS = 2000


class Attempts:
    def __init__(self, config: Repository, mounts: Mounts, publisher: Publisher, audit: Audit) -> None:
        self._config, self._mounts, self._publisher, self._audit = config, mounts, publisher, audit

    async def make(self, backend: Backend, witness: MemberStream | None) -> RefreshOutcome:
        """Gives the error, if any. Raises Aborted or Unavailable if the backend is not to blame."""
        state = self._config.state
        # While the job waited for its turn, a restore may have brought other keys.
        current = state.backends.get(backend.name)
        if current is None or current.etag != backend.etag:
            raise Aborted("the backend was changed meanwhile")
        plain = secret_fields.opened(current, state.ring)
        try:
            source = await (fetch_document(plain) if backend.openapi else self._discover(backend, witness))
            change = await self._mounts.refresh(backend, source)
        except (Aborted, Unavailable):
            raise
        except (UserError, BackendFailure) as error:
            outcome = RefreshOutcome(error=secret_fields.scrub(str(error), plain)[:MAX_ERROR_CHARACTERS])
            if isinstance(error, BackendFailure):
                outcome.error_kind = error.kind
            elif isinstance(error, Misspelt):
                outcome.rule, outcome.rule_etag = error.rule, error.etag
            elif backend.openapi:
                outcome.error_kind = ERROR_KIND_DOCUMENT
            return outcome
        except Exception as error:
            log.exception("Refreshing %s failed", backend.name)
            return RefreshOutcome(error=f"toolway failed on what the backend sent: {type(error).__name__}")
        if change:
            verdict = "pending" if change.pending else "accepted"
            changed = [f"{entry.kind} {entry.name}" for entry in change.definitions]
            self._audit.admin(
                "backend", "ChangeDefinitions", f"backends/{backend.name}", verdict, changes=changed
            )
            if change.pending:
                log.warning("%s changed %d definitions, which wait for review", backend.name, len(changed))
        return RefreshOutcome()

    async def _discover(self, backend: Backend, witness: MemberStream | None) -> bytes:
        def ready() -> list[MemberStream]:
            held = (
                (link, link.answered.backends.get(backend.name))
                for link in self._publisher.links.values()
                if link.answered
            )
            return [
                link for link, has in held if has and has.etag == backend.etag and link.audience.serves(has)
            ]

        if not await self._publisher.heard.until(ready, WORKER_SECONDS):
            raise Aborted("no worker holds the backend yet")
        links = [link for link in ready() if not link.status.report.draining] or ready()
        link = witness if witness and witness in links else random.choice(links)
        answer = None
        with anyio.move_on_after(DISCOVERY_SECONDS + 10):
            answer = await self._publisher.discover(link, backend.name)
        if answer is None:
            raise Aborted("the worker left")
        if answer.error:
            raise BackendFailure(answer.error, answer.error_kind)
        return answer.listing
