"""The history as this control plane serves it: its own part, and the way to the others."""

import asyncio
import functools
import logging
from pathlib import Path

import anyio

from controlplane.api.auth import CLUSTER, EDGE, Method, RpcCall
from controlplane.api.roles import OWNER
from controlplane.cluster.edge.claims import has_backend, writer_of
from controlplane.cluster.membership import Cluster
from controlplane.history import edge_batches, senders
from controlplane.history.archive import Archive
from controlplane.history.database import Database, HistoryUnavailable, Postgres, Sqlite
from controlplane.history.parts import Parts
from controlplane.state.repository import Repository
from controlplane.store.write_budget import Allowance, WriteBudget
from toolway.errors import UserError
from toolway.options import ControlOptions
from toolway.secrets.cluster_tokens import ClusterTokens
from toolway.v1.history_pb2 import AppendResponse, CallBatch, PartAnswer, PartQuery

log = logging.getLogger(__name__)

FILE = "history.db"
OFF = "off"
# How often old calls are dropped and small blocks merged.
UPKEEP_SECONDS = 30
# Bounds what a site adds between two upkeeps: about 20,000 calls or 64 batches a second.
SITE_ALLOWANCE = Allowance(burst=32 << 20, per_hour=4 << 30, overhead=16 << 10)


class History:
    """A database that fails stops neither the control plane nor any call. Workers and queries report it."""

    def __init__(
        self,
        options: ControlOptions,
        config: Repository,
        cluster: Cluster,
        address: str,
        tokens: ClusterTokens,
    ) -> None:
        self.keep_seconds = options.history_days * 86400
        database = _database(options.history, options.data_dir)
        self._archive = database and Archive(
            database, self.keep_seconds, options.history_megabytes << 20, members=lambda: cluster.members
        )
        self._parts = Parts(config.store, address, self.keep_seconds, options.tls, tokens)
        self._config, self._fault = config, ""
        self._budget = WriteBudget(SITE_ALLOWANCE)

    def methods(self) -> dict[str, Method]:
        return {
            "Append": Method(self._append, [CLUSTER, EDGE]),
            "ReadPart": Method(lambda query, _: self._own().read(query), [OWNER]),
        }

    async def run(self) -> None:
        if not (archive := self._archive):
            return
        try:
            is_first = True
            while True:
                try:
                    await archive.upkeep()
                    if is_first:
                        await self._parts.announce(await archive.part(), renew=False)
                    self._fault, is_first = "", False
                except Exception as error:
                    if str(error) != self._fault:
                        log.error("%s", error, exc_info=not isinstance(error, HistoryUnavailable))
                    self._fault = str(error)
                await anyio.sleep(UPKEEP_SECONDS)
        finally:
            archive.close()

    async def read(self, query: PartQuery) -> list[PartAnswer]:
        """The answer of each part."""
        archive = self._own()
        part = await archive.part()
        own, others = await asyncio.gather(archive.read(query), self._parts.read(query, part))
        answers = [own, *others]
        own.coverage.missing.extend(senders.warnings(answers, query.filter))
        return answers

    def _own(self) -> Archive:
        if not self._archive:
            raise HistoryUnavailable("This control plane keeps no history: it runs with --history off.")
        return self._archive

    async def _append(self, batch: CallBatch, call: RpcCall) -> AppendResponse:
        if not self._archive:
            return AppendResponse()
        site = writer_of(call.edge.id) if call.edge else ""
        if edge := call.edge:
            self._budget.check(site)
            is_own = functools.cache(lambda name: has_backend(name, edge, self._config.state))
            await asyncio.to_thread(edge_batches.confine, batch, edge, is_own)
        part = await self._archive.part()
        if batch.part != part:
            if batch.parting:
                # A part that has had no calls yet would not be asked.
                await self._parts.announce(part, renew=True)
                await self._archive.vouch(batch.worker)
            return AppendResponse(part=part, stored=batch.resent and await self._parts.pass_on(batch))
        await self._parts.announce(part, renew=True)
        size = await self._archive.append(batch, site)
        if site:
            self._budget.spend(site, size)
        return AppendResponse(part=part, stored=True)


def _database(url: str, data_dir: Path) -> Database | None:
    if not url:
        return Sqlite(data_dir / FILE)
    if url.startswith(("postgresql://", "postgres://")):
        return Postgres(url)
    if url != OFF:
        raise UserError("--history takes a URL that starts with postgresql://, or `off`.")
    return None
