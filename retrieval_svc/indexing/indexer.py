"""Follows the config in the background, so that neither a search nor a revocation waits for an index.

Three threads each take the newest snapshot when they are free: words, knowledge and vectors. They
are apart so that a new tool is found by its words at once, however slow the other two are.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.download import NO_MODEL, check_model, open_model
from retrieval_svc.engines.choice import dense_engines, lexical_engine
from retrieval_svc.index.outages import LEXICAL, MODEL
from retrieval_svc.index.term_cache import AnalysisFile
from retrieval_svc.indexing.builder import Index
from retrieval_svc.search import Knowledge, about_backends
from toolway.backoff import Backoff
from toolway.cluster.snapshot import Snapshot
from toolway.options import RetrievalOptions
from toolway.v1.status_pb2 import IndexReport

log = logging.getLogger(__name__)

# How often a part that is down is tried again.
RETRY_SECONDS = 1
# The pause between attempts to get the model doubles up to this, to spare the hub and the log.
MAX_MODEL_RETRY_SECONDS = 120
# How often the dense engine is checked for tools that it lost, as a shared or restored Milvus may.
AUDIT_SECONDS = 60
# A version is reported as indexed after this long, even if its chains and rules are not derived yet.
KNOWLEDGE_SECONDS = 0.5
# Those of more new tools than this take longer anyway, so a start does not wait for them at all.
MAX_AWAITED_TOOLS = 5000
# On a busy core, embedding gets a quarter of the time and a worker or a search the rest.
EMBEDDING_NICENESS = 5
# How long a stop waits for each thread. Only a download or a hung engine takes longer.
STOP_SECONDS = 1


class _Chore:
    """Runs a step whenever it is woken, and every RETRY_SECONDS."""

    def __init__(self, step: Callable[[], None], stopping: threading.Event, niceness: int = 0) -> None:
        self._step, self._stopping, self._niceness = step, stopping, niceness
        self._due = threading.Event()
        self.wake = self._due.set
        self.thread = threading.Thread(target=self._run, name=step.__name__, daemon=True)

    def _run(self) -> None:
        # Elsewhere a priority belongs to the whole process.
        if sys.platform == "linux":
            os.nice(self._niceness)
        while not self._stopping.is_set():
            self._due.clear()
            try:
                self._step()
            except Exception:
                log.exception("Indexing failed, and will be tried again")
                self._stopping.wait(10 * RETRY_SECONDS)
            self._due.wait(RETRY_SECONDS)


class Indexer:
    def __init__(self, options: RetrievalOptions, knowledge_seconds: float = KNOWLEDGE_SECONDS) -> None:
        """Raises UserError for a model or engine that can never work."""
        check_model(options.model, options.embedding_url)
        self._options, self._knowledge_seconds = options, knowledge_seconds
        self._dense_engine = dense_engines(options.milvus, options.milvus_ca)
        self.index = Index(lexical_engine(options.lucene))
        self._analysis = AnalysisFile(options.data_dir / "analysis.cache")
        # The corpus that was last offered to that file.
        self._saved = self.index.ranker.corpus
        # The newest config, and the one whose tools the index holds.
        self._wanted = self.indexed = Snapshot()
        self.knowledge = Knowledge.of(self.indexed)
        self._reported = ""
        self._derived = threading.Condition()
        self._download = (0, 0)
        self._model_backoff = Backoff(first=2 * RETRY_SECONDS, last=MAX_MODEL_RETRY_SECONDS)
        self._model_due, self._audit_due = 0.0, 0.0
        self._on_change: Callable[[], object] = lambda: None
        self._stopping = threading.Event()
        self._words = _Chore(self._index_words, self._stopping)
        self._knowing = _Chore(self._derive_knowledge, self._stopping)
        self._vectors = _Chore(self._index_vectors, self._stopping, EMBEDDING_NICENESS)

    def start(self, on_change: Callable[[], object]) -> None:
        """`on_change` is called, from any thread, when there is news to report."""
        self._on_change = on_change
        for chore in (self._words, self._knowing, self._vectors):
            chore.thread.start()

    def stop(self) -> None:
        self._on_change = lambda: None
        self._stopping.set()
        for chore in (self._words, self._knowing, self._vectors):
            chore.wake()
            chore.thread.join(STOP_SECONDS)
        self._save()
        self.index.close()

    def follow(self, snapshot: Snapshot) -> None:
        self._wanted = snapshot
        self._words.wake()
        with self._derived:
            self._derived.notify_all()

    def degraded(self) -> str:
        """Why search is not at its best, in words that any caller may read."""
        index, wanted = self.index, self._wanted
        reasons = [f"{part} is unavailable" for part in list(index.faults)]
        if not wanted.version or self.indexed.tools is not wanted.tools:
            reasons.append("the newest tools are not indexed yet")
        elif not self.knowledge.holds_for(wanted):
            reasons.append("prerequisites and rewrite rules are being derived")
        if self._options.model == NO_MODEL:
            pass
        elif MODEL in index.faults:
            reasons.append("search is lexical only")
        elif not index.ranker.vectors:
            reasons.append("search is lexical only until the embedding model is loaded")
        elif not index.is_complete and not index.faults:
            share = min(index.embedded * 100 // max(len(index.ranker.corpus), 1), 99)
            reasons.append(f"embedding is {share}% done, and the other tools are found by their words alone")
        return "; ".join(reasons)

    def report(self) -> IndexReport:
        causes = "; ".join(list(self.index.faults.values()))
        return IndexReport(
            version=self._reported,
            tools=len(self.index.ranker.corpus),
            embedded=self.index.embedded,
            degraded=self.degraded() + (f" ({causes})" if causes else ""),
            downloaded_bytes=self._download[0],
            download_bytes=self._download[1],
        )

    def _index_words(self) -> None:
        snapshot = self._wanted
        if snapshot is not self.indexed:
            about = about_backends(snapshot)
            if snapshot.tools is not self.indexed.tools or about != self.index.ranker.corpus.about:
                stored = None if self.index.ranker.corpus else self._analysis.load()
                self.index.update(list(snapshot.tools.values()), about, stored)
            self.indexed = snapshot
            self._knowing.wake()
            new = len(snapshot.tools) - len(self.knowledge.snapshot.tools)
            with self._derived:
                self._derived.wait_for(
                    lambda: self.knowledge.holds_for(snapshot) or self._wanted is not snapshot,
                    self._knowledge_seconds if new <= MAX_AWAITED_TOOLS else 0,
                )
            self._reported = snapshot.version
            self._vectors.wake()
            self._on_change()
        elif LEXICAL in self.index.faults:
            self.index.sync_lexical(self.index.ranker.corpus)
        else:
            # The config has been still for RETRY_SECONDS, so a burst of changes is written once.
            self._save()

    def _save(self) -> None:
        if (corpus := self.index.ranker.corpus) is not self._saved:
            self._saved = corpus
            self._analysis.save(corpus.analysis())

    def _derive_knowledge(self) -> None:
        snapshot, start = self.indexed, time.monotonic()
        if not self.knowledge.holds_for(snapshot):
            self.knowledge = Knowledge.of(snapshot, self.knowledge)
            with self._derived:
                self._derived.notify_all()
            self._on_change()
            if self._wanted is not snapshot:
                # While backends keep arriving, leave the interpreter to the words half of the time.
                self._stopping.wait(time.monotonic() - start)

    def _index_vectors(self) -> None:
        # The model waits for the first config: so the gateway is ready sooner, and an empty corpus
        # never empties a shared Milvus.
        if self._options.model == NO_MODEL or not self._reported:
            return
        if not self.index.ranker.vectors and time.monotonic() >= self._model_due:
            self._load_model()
        before = self.degraded()
        while not self._stopping.is_set() and self.index.embed_some():
            pass
        if self.index.is_complete and time.monotonic() >= self._audit_due:
            self._audit_due = time.monotonic() + AUDIT_SECONDS
            self.index.sync_dense()
        if self.degraded() != before:
            self._on_change()

    def _load_model(self) -> None:
        options = self._options
        with self.index.faults.guard(MODEL):
            model = open_model(options.model, options.embedding_url, options.embedding_key, self._downloaded)
            embeddings = Embeddings(model, options.data_dir / "embeddings")
            # Gateways that share a Milvus, and models, each have a collection of their own.
            store = self.indexed.version.store
            self.index.use(embeddings, self._dense_engine(f"{store} {model.identity}", embeddings.width))
            self.index.faults.mend(MODEL)
        self._download = (0, 0)
        self._model_due = time.monotonic() + self._model_backoff.next_pause()
        self._on_change()

    def _downloaded(self, done: int, size: int) -> None:
        self._download = (done, size)
        self._on_change()
