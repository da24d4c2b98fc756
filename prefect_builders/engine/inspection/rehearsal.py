"""Building some items into a scratch target, with the chunks of a real run.

`audit.py` calls this to see what a build would give, without touching the real target.
"""

from __future__ import annotations

from prefect_builders import limits
from prefect_builders.engine.chunk import ChunkSpec
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.local import Display, run_chunks
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import CHUNKS_PER_WORKER, Run, Setting
from prefect_builders.engine.template.connection import connected
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.errors import CodeError
from prefect_builders.incremental.fingerprint import discounting_changes
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.incremental.reads.active_guard import Guard
from prefect_builders.incremental.reads.guard import guarded_by
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool

FEW = 20
"""Up to this many items are not worth starting workers for."""


def rehearse(
    twin: TemplateDefinition, records: Records, work: Spool[Work], show: Display | None
) -> None:
    """Build these items with a copy of a builder, and raise `CodeError` if a chunk fails.

    `twin` has a scratch target, and `records` are those of the builder that it copies.
    """
    setting = Setting(serial=len(work) <= FEW)
    with _Rehearsal(twin, setting, records, work) as run:
        run.prechunk()
        run_chunks(run, show)
    if run.counts.errors:
        raise CodeError(f"{run.name} could not be computed: {run.counts.errors[0]}")


class _Rehearsal(Run):
    """A run that only computes the items that it is given.

    It has no plan and no end: it makes no index, runs no check and calls no `finalize`.
    """

    definition: TemplateDefinition

    def __init__(
        self, twin: TemplateDefinition, setting: Setting, records: Records, work: Spool[Work]
    ) -> None:
        super().__init__(twin, Options(retries=0), setting)
        self._fingerprint = records.fingerprint
        self._work = work
        self._tag = Tag(records.target.owner, self._fingerprint.digest, "rehearsal", "0")

    def prechunk(self) -> None:
        self._plan()

    def _plan(self) -> None:
        self._open_pool()
        self._cleanup.enter_context(discounting_changes(self.definition.builder))
        with guarded_by(Guard(self._fingerprint.permit, self.definition.builder)):
            self._cleanup.enter_context(connected(self.definition))
        self.definition.new_target().prepare()
        count = max(
            CHUNKS_PER_WORKER * self.budget.size, self._work.weight // limits.CHUNK_DOCUMENTS
        )
        self._chunks = enumerate(self._work.split(count), 1)

    def _next(self) -> ChunkSpec | None:
        number, work = next(self._chunks, (0, []))
        if not work or self.counts.errors:
            return None
        return TemplateSpec(
            label=str(number),
            options=self.options,
            timeout=self.definition.timeout,
            idempotent=True,
            tag=self._tag,
            work=work,
            code=self._fingerprint.code,
            permit=self._fingerprint.permit,
        )

    @property
    def window(self) -> int:
        return self.pool.budget.size

    def progress(self) -> tuple[int, int | None]:
        counts = self.counts_so_far()
        return counts.built + counts.failed + counts.gone, len(self._work)
