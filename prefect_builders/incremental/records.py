"""All that is stored about one builder: its documents, its manifest and its failure log.

Planning starts by entering a `Records`. That works out which of the target's builders this one is,
and gives the planner its lineage, its target and its record from the last run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Self

from prefect_builders.errors import ConfigurationError, StoreConfigurationError, StoreUnavailable
from prefect_builders.incremental import failures, present
from prefect_builders.incremental.changes.unsaved import UnsavedProgress
from prefect_builders.incremental.definition import IncrementalDefinition
from prefect_builders.incremental.failures import Failure, FailureLog, as_failure
from prefect_builders.incremental.manifest import check_results
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.fence import fenced
from prefect_builders.incremental.manifest.ownership import Ownership
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.manifest.release_note import BarredVersion, Standing
from prefect_builders.incremental.reads.file_log import FileGeneration, FileLog, has_file_records
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.stores import MemoryStore, Store
from prefect_builders.stores.generations import LIVE


def whole_fingerprint(definition: IncrementalDefinition, take_over: bool) -> TemplateFingerprint:
    """Return the builder's fingerprint, with the state of the files that its code has read."""
    fingerprint = definition.take_fingerprint()
    if not has_file_records(definition.builder):
        return fingerprint.with_files(FileGeneration())
    with Records(definition, fingerprint, take_over) as records:
        return records.fingerprint


MOST_SAVES = 100


class Records:
    """A builder's stored state, as a context manager. Entering identifies it, and writes nothing.

    Attributes
    ----------
    before : Manifest
        The builder as its last run left it.
    manifest : Manifest
        The builder as it is now.
    unsaved : UnsavedProgress, optional
        What `before` has from the last run that the stored record lacks.
    now : datetime
        The time for which the query and the expiry of documents are judged.
    lasting : bool
        False if the login may not use the stores beside the target. The marks are then all that
        a later run knows, which costs it time.
    """

    def __init__(
        self,
        definition: IncrementalDefinition,
        fingerprint: TemplateFingerprint | None = None,
        take_over: bool = False,
    ) -> None:
        self.definition = definition
        self._take_over = take_over
        self.fingerprint = fingerprint or definition.take_fingerprint()
        self.lineage = definition.new_lineage()
        self.target = definition.new_target()
        self.now = present.now()
        self.lineage.set_time(self.now)
        self.lasting = True
        self.unsaved: UnsavedProgress | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self._cleanup.callback(self.target.close)
            self._identify()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _identify(self) -> None:
        """Find the builder's stored record, and describe the builder as it is now."""
        definition = self.definition
        store = self.target.store
        if any(source.store.identity == store.identity for source in self.lineage.sources):
            raise ConfigurationError(
                f"{store.name} is both the source and the target of {definition.name}, so "
                "the results would overwrite the data. Give it another target."
            )
        self._manifests = self._beside(manifest.SUFFIX, manifest.KEY)
        try:
            known = manifest.read_manifests(self._manifests)
        except StoreConfigurationError as error:
            known = []
            self._do_without(error)
        me = definition.identify()
        listed = definition.find_listed()
        self.ownership = Ownership(
            me, self.fingerprint, self.lineage, self.target, known, listed, self._take_over
        )
        self.before = self.ownership.own_record()
        owner = self.before.owner
        self.target.owner = owner
        self.file_log = FileLog(definition.builder, owner, self.fingerprint.permit)
        if self.fingerprint.files is None:
            self.fingerprint = self.fingerprint.with_files(self.file_log.generation_now())
        self.target.replaced = self.ownership.replaced
        self.target.shared = self.ownership.has_others(owner)
        keys = [source.store.key for source in self.lineage.sources[:1]]
        keys += [store.key, "one" if self.target.keyed_by_item else "many"]
        described = self.before.describing(me, store.identity, keys, self.fingerprint.code)
        parts = self.fingerprint.parts_while_running(self.before.parts)
        self.manifest = replace(
            described,
            logic_digest=self.fingerprint.logic_digest,
            parts=parts,
            reads=self.fingerprint.versions_while_running(),
            query_moves=any(callable(source.given_query) for source in self.lineage.sources),
            sharing=self.ownership.sharing,
        )
        if self._dates_may_be_of_other_sources():
            self.manifest = replace(self.manifest, compared_with=[])
        elif not self.before.name:
            self.manifest = replace(self.manifest, compared_with=me.sources)
        self.failure_log = FailureLog(self._beside(failures.SUFFIX, failures.KEY), owner)

    def take_up(self, unsaved: UnsavedProgress) -> None:
        """Go on from the last run's progress, unless another run has saved a checkpoint since."""
        if self.before.checkpoint == unsaved.over:
            self.unsaved = unsaved
            self.before = unsaved.applied_to(self.before)
            self.manifest = unsaved.applied_to(self.manifest)

    def _dates_may_be_of_other_sources(self) -> bool:
        """Return whether the revisions in the marks may come from other sources than today's."""
        before = self.before
        now = self.manifest
        if before.name:
            return before.compared_with != now.sources
        # Other code means a rebuild anyway, or results that the user vouches for.
        return before.scope_digest != now.scope_digest and self.ownership.has_my_code(before)

    @property
    def by_content(self) -> bool:
        """Whether documents must be compared by content, as their source is another one now."""
        return self.manifest.compared_with != self.manifest.sources

    @property
    def has_new_fingerprint(self) -> bool:
        """Whether the builder's code, values or undeclared inputs are new to the target."""
        if self.before.fingerprint != self.manifest.fingerprint:
            return True
        return self.fingerprint.reads_changed(self.before.parts)

    @property
    def barred(self) -> BarredVersion | None:
        """The reason for which releases keep this version of the builder from writing, if any."""
        return next(filter(self.manifest.has_version, self.before.release.barred), None)

    @property
    def needs_release(self) -> bool:
        """Whether the builder has `staged=True`, and must now be staged and published."""
        if not self.definition.staged or self.target.store.generation != LIVE:
            return False
        if barred := self.barred:
            return barred.standing is Standing.STAGED
        return self.has_new_fingerprint

    def _beside(self, suffix: str, key: str) -> Store:
        """Open a store beside the target, or one in memory if the login may not use those."""
        store = self.target.store.sibling(suffix, key) if self.lasting else MemoryStore(key=key)
        self._cleanup.callback(store.close)
        return store

    def _do_without(self, error: Exception) -> None:
        """Warn, and keep the manifest and the failure log in memory from now on."""
        message = "%s keeps no manifest and no failure log, so its runs are slower: %s"
        self.definition.logger.warning(message, self.definition.name, error)
        self.lasting = False
        self._manifests = self._beside(manifest.SUFFIX, manifest.KEY)
        self.failure_log = FailureLog(self._beside(failures.SUFFIX, failures.KEY), "")
        self.failure_log.owner = self.target.owner

    def claim(self, record: Manifest) -> None:
        """Save the record before the run's first write, unless the run is out of date.

        Raises `Superseded` if another version of the builder has run since this one was planned.
        """

        def unless_superseded(latest: Manifest) -> Manifest:
            self._refuse_other_version(latest)
            return record

        self.manifest = record
        self.amend(unless_superseded)

    def check_version(self) -> Manifest | None:
        """Raise `Superseded` as `claim` would, and write nothing. Return the stored record."""
        latest, _ = manifest.stored_manifest(self._manifests, self.target.owner)
        self._refuse_other_version(latest or self.before)
        return latest

    def fenced(self) -> AbstractContextManager[None]:
        """Check the version, and keep the block's writes out of any release that comes later."""
        return fenced(self.target.store, self.check_version)

    def _refuse_other_version(self, latest: Manifest) -> None:
        manifest.refuse_other_version(latest, [self.before.version, self.manifest.version])

    def amend(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        """Replace the stored record by what `change` makes of it, and return what it replaced.

        No other run's save can fall between the reading and the writing. If one does, `change` is
        called again, so a try only fails because another run has succeeded.
        """
        for _ in range(MOST_SAVES):
            try:
                stored, condition = manifest.stored_manifest(self._manifests, self.target.owner)
                latest = stored or self.manifest
                changed = replace(change(latest), release=latest.release)
                if manifest.save_manifest(self._manifests, changed, condition):
                    return latest
            except StoreConfigurationError as error:
                self._do_without(error)
        raise StoreUnavailable(f"other runs keep changing {self._manifests.name}.")

    def forget(self, owner: str) -> None:
        """Remove the records of a builder whose documents are now this one's."""
        self._manifests.delete([owner, check_results.PREFIX + owner])
        FailureLog(self.failure_log.store, owner).clear()
        self.file_log.inherit(owner, self.fingerprint.generation)

    def failures(self) -> Iterator[Failure]:
        """Yield the failed items in key order.

        The target's own failure records stand in where the log has no entry.
        """
        logged = ((entry["key"], as_failure(entry)) for entry in self.failure_log.entries())
        recorded = ((failure.key, failure) for failure in self.target.failure_records())
        for pair in side_by_side(logged, recorded):
            _, failure = next(filter(None, pair))  # The log's entry comes first, if there is one.
            yield failure
