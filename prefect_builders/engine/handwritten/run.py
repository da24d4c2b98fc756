"""A run of a builder that finds its own items.

There is no comparison with the target. The run hands out the chunks of the builder's `prechunk`, or
else batches of the items from `get_items`. Its ledger records the finished ones, which a retry
skips.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sized
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.handwritten import method_calls, shared_state
from prefect_builders.engine.handwritten.batch_processor import BatchProcessor
from prefect_builders.engine.handwritten.batches import batches
from prefect_builders.engine.handwritten.chunks import BatchSpec, LoadedWithLedger, PrechunkSpec
from prefect_builders.engine.handwritten.prechunk import Splittable, Unsplittable, adjusted, split
from prefect_builders.engine.handwritten.run_notes import (
    RunNote,
    read_note,
    save_note,
    simple_parameters,
)
from prefect_builders.engine.indexes import ensure_indexes
from prefect_builders.engine.modes import Mode, without_chunks
from prefect_builders.engine.protocol import items_of, stores_of
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import CHUNKS_PER_WORKER, Run
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import MemoryStore, Store, as_store
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers import explain


class HandWrittenRun(Run):
    """Workers take `prechunk`'s chunks if they can. Otherwise this process reads and writes."""

    @property
    def builder(self) -> UserBuilder:
        return self.definition.builder

    def _plan(self) -> None:
        builder = self.builder
        template = self.definition if isinstance(self.definition, TemplateDefinition) else None
        self._adapter = adapt(builder)
        if template and template.delete_orphans:
            raise ConfigurationError(
                f"{self.name} picks its own items in get_items, so its orphans cannot be known. "
                "Give it a query instead, or turn delete_orphans off."
            )
        if template and not template.function.is_plain:
            raise ConfigurationError(
                f"{self.name} finds its own items, so its calls cannot be batched, async, limited "
                "or cached. Use query=, or have get_items go through super().get_items()."
            )
        if self.options.full:
            self.logger.warning("%s chooses its own items, so `full` cannot add any.", self.name)
        self._done = 0
        self._total: int | None = None
        note = self._new_note()  # before the builder's own code can change an attribute
        self._cleanup.enter_context(adjusted(builder, self.options, self.setting.retrying))
        self._open_pool()
        builder.connect()
        if template:
            template.builder.ensure_indexes()
        self._open_ledger()
        self._note = read_note(self.ledger) or note
        save_note(self.ledger, self._note)
        self.loaded = LoadedWithLedger(self.pool, self.ledger)
        self._chunks = self._chunks_to_do()

    def _chunks_to_do(self) -> Iterator[ChunkSpec]:
        """Return the chunks of `prechunk` if the mode allows, or else batches of the items."""
        if self.ledger.complete:
            self.logger.info("The run is complete already, so there is nothing to retry.")
            return iter(())
        if self.decision.mode is Mode.CHUNKS:
            plan = self._split()
            if plan is not None:
                return self._planned_chunks(plan)
        if self.setting.remote:
            message = "%s runs on this machine: only the chunks from a prechunk go to the cluster."
            self.logger.warning(message, self.name)
        return self._batch_chunks(items_of(self.builder))

    def _new_note(self) -> RunNote:
        narrowed = bool(self.options.query or self.options.limit)
        return RunNote(
            began=utc_now(),
            parameters=digest(simple_parameters(self.builder)),
            narrowed=narrowed,
            partial=narrowed and not method_calls.clears_targets(self.builder),
        )

    def _open_ledger(self) -> None:
        """Open the run's ledger beside the first target.

        A serial run, or one that has no such place, keeps its ledger in memory. The ledger's name
        has a digest of the parameters, stores, query and limit, so that only a like run is resumed.
        """
        builder = self.builder
        simple = simple_parameters(builder)
        stores = [store.identity for store in map(as_store, stores_of(builder)) if store.shared]
        scope = [simple, stores, getattr(builder, "query", None), self.options.limit]
        name = f"{self.name}:{digest(scope)}"

        def opened(store: Store) -> ledger.Ledger:
            self._cleanup.callback(store.close)
            run_ledger = ledger.Ledger(store, name, self.setting.run_id)
            resume = bool(self.options.retry_failed) and not self._adapter.records_failures
            run_ledger.open(resume, may_repeat=self._adapter.idempotent)
            return run_ledger

        if builder.targets and not self.setting.serial:
            try:
                self.ledger = opened(
                    as_store(builder.targets[0]).sibling(ledger.SUFFIX, ledger.KEY)
                )
                return
            except StoreConfigurationError as error:  # a login may be limited to the target
                self.logger.warning("A retry will redo every chunk. No ledger: %s", error)
        if self.setting.retrying and not self._adapter.idempotent:
            raise ConfigurationError(f"{self.name} is not idempotent, and has no ledger to resume.")
        self.ledger = opened(MemoryStore(key=ledger.KEY))

    def _split(self) -> list[Document] | None:
        """Return `prechunk`'s chunks, or None if they would not add up to a serial run."""
        saved = self.ledger.saved_plan()
        if saved is not None:
            return saved
        if not self.setting.remote:
            self.pool.warm(1)
        count = self.options.chunks or CHUNKS_PER_WORKER * self.budget.size
        try:
            self._refuse_state_from_connect()
            chunks = split(cast(Splittable, self.builder), count)  # Its mode says that it is.
        except Unsplittable as reason:
            self._adopt(without_chunks(self.definition, str(reason), unexpected=True))
            return None
        self.ledger.save_plan(chunks)
        return chunks

    def _refuse_state_from_connect(self) -> None:
        """Raise `Unsplittable` if `connect`, which ran after the mode was chosen, made state."""
        if self.definition.declared_mode:
            return
        if state := shared_state.between_chunks(self.builder):
            raise Unsplittable(state)

    def _spec_fields(self, label: str) -> dict[str, Any]:
        """Return the fields that both kinds of chunk spec have."""
        limits = {"timeout": self._adapter.timeout, "idempotent": self._adapter.idempotent}
        return {"label": label, "options": self.options, "run": self.ledger.run, **limits}

    def _planned_chunks(self, plan: list[Document]) -> Iterator[ChunkSpec]:
        """Yield a spec for each of `prechunk`'s chunks that the ledger does not have as done."""
        self._total = len(plan)
        for number, changes in enumerate(plan, 1):
            chunk = PrechunkSpec(
                number=number, changes=changes, **self._spec_fields(f"{number}/{len(plan)}")
            )
            if self.ledger.is_new or self.ledger.state_of(chunk.entry)[0] != "done":
                yield chunk
            else:
                self._done += 1

    def _batch_chunks(self, items: Any) -> Iterator[ChunkSpec]:
        """Yield a spec for each batch, unless an earlier attempt has written the same items."""
        builder = self.builder
        self.loaded = LoadedWithLedger(
            self.pool,
            self.ledger,
            BatchProcessor(self.definition, self.pool, self.decision.mode),
        )
        # Skipping a batch is wrong if its writes were since undone, or its state is needed.
        resumes = not (
            self.ledger.is_new
            or method_calls.clears_targets(builder)
            or shared_state.between_batches(builder)
        )
        wanted = islice(items, self.options.limit)
        for number, batch in enumerate(batches(wanted, builder.chunk_size), 1):
            # A generator may set the builder's `total` at any time.
            self._total = self._expected_batches(items)
            label = str(number)
            if self._total and number <= self._total:
                label += f"/{self._total}"
            chunk = BatchSpec(number=number, batch=batch, **self._spec_fields(label))
            if (
                resumes
                and chunk.digest
                and self.ledger.state_of(chunk.entry) == ("done", chunk.digest)
            ):
                self._done += 1
                self.counts += Counts(unchanged=len(batch.items))
            else:
                yield chunk

    def _expected_batches(self, items: Any) -> int | None:
        """Return the number of batches, if the items have a length or the builder has a `total`."""
        total = len(items) if isinstance(items, Sized) else getattr(self.builder, "total", None)
        if total is None:
            return None
        if self.options.limit:
            total = min(total, self.options.limit)
        return math.ceil(total / self.builder.chunk_size)

    @property
    def window(self) -> int:
        # One batch at a time: the next may depend on what this one writes.
        return 2 * self.budget.size if self.decision.mode is Mode.CHUNKS else 1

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
        """Count the failure records that earlier runs have left in the target."""
        if self._adapter.records_failures:
            recorded = self.definition.targets[0].count(
                {"state": "failed", "error": {"$exists": True}}
            )
            self.counts += Counts(failed_earlier=max(0, recorded - self.counts.failed))

    def finalize(self) -> Report:
        """End the run. The checks come last, as the builder's own `finalize` may write too."""
        super().finalize()
        checks = self.checks
        targets = self.builder.targets
        if checks.listed or self.definition.indexes:
            for target in targets:
                as_store(target).connect()
        ensure_indexes(self.definition)  # only now, as the builder may have dropped its target
        self.counts += Counts(checks=checks.run(targets, self.options.take_over))
        self._note_the_end()
        return self.report()

    def _note_the_end(self) -> None:
        ended = utc_now()
        built = self._note.built + self.counts.built
        failed = self.counts.failed + self.counts.failed_earlier
        save_note(self.ledger, replace(self._note, ended=ended, built=built, failed=failed))
        if built:
            self.counts += Counts(last_built=ended)

    def _call_finalize(self) -> None:
        if not self.ledger.complete:
            super()._call_finalize()
            self.ledger.close()
