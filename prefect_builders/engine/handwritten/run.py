"""A run of a builder that finds its own items, whether ours or maggma's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.handwritten.batch_processor import BatchProcessor
from prefect_builders.engine.handwritten.batches import batches, is_maggma_template
from prefect_builders.engine.handwritten.chunks import BatchSpec, LoadedWithLedger, PrechunkSpec
from prefect_builders.engine.handwritten.prechunk import Unsplittable, apply_chunk, split
from prefect_builders.engine.protocol import is_ours, is_template, items_of, stores_of
from prefect_builders.engine.report import Counts
from prefect_builders.engine.run import Run
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.fingerprint.parameters import (
    attribute_for,
    is_operational,
    parameters,
)
from prefect_builders.stores import MemoryStore, Store, as_store
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers import ProcessPool, explain

CHUNKS_PER_WORKER = 4
MAGGMA_GRACE_SECONDS = 1
_CLEARING = {"remove_docs", "delete_many", "drop"}


class HandWrittenRun(Run):
    """Workers take `prechunk`'s chunks if they can. Otherwise this process reads and writes."""

    def _plan(self) -> None:
        builder = self.builder
        self._idempotent = getattr(builder, "idempotent", True)
        self._timeout = builder.timeout if is_ours(builder) else None
        if isinstance(self._timeout, tuple):  # a ported builder's own, such as for `requests`
            self._timeout = None
        if is_template(builder) and builder.delete_orphans:
            raise ConfigurationError(
                f"{self.name} picks its own items in get_items, so its orphans cannot be known. "
                "Give it a query instead, or turn delete_orphans off."
            )
        if is_maggma_template(builder) and builder.timeout:  # its own alarm goes first, if it can
            self._timeout = builder.timeout + MAGGMA_GRACE_SECONDS
        self._done = 0
        self._total: int | None = None
        self._narrow()
        self._include_failures()
        self._open_pool(
            self._timeout, attribute_use.state_outside(builder) or self._clears("connect")
        )
        builder.connect()
        if is_template(builder):
            builder.ensure_indexes()
        self._open_ledger()
        self.loaded = LoadedWithLedger(self.pool, self.ledger)
        self._plan_of_chunks = None if self.ledger.complete else self._split()
        if self.ledger.complete:
            self.logger.info("The run is complete already, so there is nothing to retry.")
            self._chunks: Iterator[ChunkSpec] = iter(())
        elif self._plan_of_chunks is not None:
            self._chunks = self._planned_chunks(self._plan_of_chunks)
        else:
            self._chunks = self._batch_chunks(items_of(builder))

    def _narrow(self) -> None:
        if self.options.full:
            self.logger.warning("%s chooses its own items, so `full` cannot add any.", self.name)
        if self.options.query:
            if not (attribute := attribute_for(self.builder, "query")):
                raise ConfigurationError(f"{self.name} has no query attribute to narrow.")
            whole = getattr(self.builder, attribute)
            self._cleanup.callback(setattr, self.builder, attribute, whole)
            apply_chunk(self.builder, {"query": self.options.query})

    def _include_failures(self) -> None:
        """A template would take the failure records that it wrote for finished work."""
        builder = self.builder
        self._is_template = is_template(builder) or is_maggma_template(builder)
        if self._is_template and (self.options.retry_failed or self.setting.retrying):
            self._cleanup.callback(setattr, builder, "retry_failed", builder.retry_failed)
            builder.retry_failed = True

    def _open_ledger(self) -> None:
        builder = self.builder
        settings = {k: v for k, v in parameters(builder).items() if not is_operational(k, v)}
        simple = {k: v for k, v in settings.items() if isinstance(v, str | int | float)}
        stores = [store.identity for store in map(as_store, stores_of(builder)) if store.shared]
        scope = [simple, stores, getattr(builder, "query", None), self.options.limit]
        name = f"{self.name}:{digest(scope)}"

        def opened(store: Store) -> ledger.Ledger:
            self._cleanup.callback(store.close)
            book = ledger.Ledger(store, name, self.setting.run_id)
            book.open(resume_last=bool(self.options.retry_failed) and not self._is_template)
            return book

        if builder.targets and not self.setting.serial:
            try:
                self.ledger = opened(
                    as_store(builder.targets[0]).sibling(ledger.SUFFIX, ledger.KEY)
                )
                return
            except StoreConfigurationError as error:  # a login may be limited to the target
                self.logger.warning("A retry will redo every chunk. No ledger: %s", error)
        if self.setting.retrying and not self._idempotent:
            raise ConfigurationError(f"{self.name} is not idempotent, and has no ledger to resume.")
        self.ledger = opened(MemoryStore(key=ledger.KEY))

    def _split(self) -> list[Document] | None:
        """The chunks that workers can do alone, or None if this process must read and write."""
        builder, pool = self.builder, self.pool
        if (
            self.setting.serial
            or self.options.limit
            or not attribute_use.overrides(builder, "prechunk")
        ):
            return None
        # maggma's own templates have a `prechunk` that loses work.
        if is_maggma_template(builder) and "prechunk" in attribute_use.mentioned(
            builder, "prechunk"
        ):
            return None
        if not isinstance(pool, ProcessPool) or pool.pickled.store_server.has_proxies:
            return None
        if (saved := self.ledger.saved_plan()) is not None:
            return saved
        try:
            if reason := attribute_use.state_for_finalize(builder) or self._clears_targets():
                raise Unsplittable(reason)
            if not self.setting.remote:
                pool.warm(1)
            chunks = split(builder, self.options.chunks or CHUNKS_PER_WORKER * self.budget.size)
        except Unsplittable as reason:
            self.logger.warning("%s is read and written in one process: %s.", self.name, reason)
            return None
        self.ledger.save_plan(chunks)
        return chunks

    def _clears_targets(self) -> str:
        """A stateful `update_targets` that removes documents may do so only the first time."""
        stateful = attribute_use.changed(self.builder, "update_targets")
        return self._clears("connect", "get_items", *(["update_targets"] if stateful else []))

    def _clears(self, *methods: str) -> str:
        for method in methods:
            if clears := _CLEARING & attribute_use.mentioned(self.builder, method):
                return f"{method} calls {min(clears)}"
        return ""

    def _common(self, label: str) -> dict[str, Any]:
        limits = {"timeout": self._timeout, "idempotent": self._idempotent}
        return {"label": label, "options": self.options, **limits}

    def _planned_chunks(self, plan: list[Document]) -> Iterator[ChunkSpec]:
        self._total = len(plan)
        for number, changes in enumerate(plan, 1):
            chunk = PrechunkSpec(
                number=number, changes=changes, **self._common(f"{number}/{len(plan)}")
            )
            if self.ledger.is_new or self.ledger.state_of(chunk.entry)[0] != "done":
                yield chunk
            else:
                self._done += 1

    def _batch_chunks(self, items: Any) -> Iterator[ChunkSpec]:
        builder, limit = self.builder, self.options.limit
        self.loaded = LoadedWithLedger(
            self.pool, self.ledger, BatchProcessor(builder, self.pool, self.logger)
        )
        # Skipping a batch is wrong if its writes were since undone, or its state is needed.
        resumes = not (
            self.ledger.is_new or self._clears_targets() or attribute_use.is_stateful(builder)
        )
        for number, batch in enumerate(batches(islice(items, limit), builder.chunk_size), 1):
            total = len(items) if isinstance(items, Sized) else getattr(builder, "total", None)
            self._total = total and math.ceil(min(total, limit or total) / builder.chunk_size)
            label = f"{number}/{self._total}" if number <= (self._total or 0) else str(number)
            chunk = BatchSpec(number=number, batch=batch, **self._common(label))
            if (
                resumes
                and chunk.digest
                and self.ledger.state_of(chunk.entry) == ("done", chunk.digest)
            ):
                self._done += 1
                self.counts += Counts(unchanged=len(batch.items))
            else:
                yield chunk

    @property
    def window(self) -> int:
        # One batch at a time: the next may depend on what this one writes.
        return 1 if self._plan_of_chunks is None else 2 * self.budget.size

    def progress(self) -> tuple[int, int | None]:
        return self._done, self._total

    def _next(self) -> ChunkSpec | None:
        try:
            return next(self._chunks, None)
        except Exception as error:
            if self.setting.serial or not self.counts.chunks:
                raise
            self.counts += Counts(errors=(f"reading stopped: {explain(error)}",))
            return None

    def record(self, spec: ChunkSpec, outcome: Outcome) -> None:
        super().record(spec, outcome)
        self._done += 1

    def _settle(self) -> None:
        if self._is_template:
            recorded = as_store(self.builder.target).count(
                {"state": "failed", "error": {"$exists": True}}
            )
            self.counts += Counts(failed_earlier=max(0, recorded - self.counts.failed))

    def _call_finalize(self) -> None:
        if not self.ledger.complete:
            super()._call_finalize()
            self.ledger.close()
