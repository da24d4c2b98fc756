"""The values that pass between a template's run, a chunk's supervisor and its worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from prefect_builders.engine.chunk import ChunkSpec
from prefect_builders.engine.report import Counts
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.manifest.record import BuilderVersion
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.incremental.reads.active_guard import Permit
from prefect_builders.incremental.target.keyed import Output
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers.faults import headline, user_traceback


@dataclass(frozen=True, kw_only=True)
class TemplateSpec(ChunkSpec):
    """A template's chunk: its stale keys, and the tag to write with their results.

    Attributes
    ----------
    trial : int
        How many items, at the start of `work`, are tried first. If all fail, the chunk stops.
    vanished, witnesses : tuple
        As in `Outcome`, from earlier attempts.
    version : BuilderVersion, optional
        The version in the builder's manifest. The chunk stops once the stored one differs.
    input_sizes : mapping
        By the role of each input that items can outlive: its documents when the run was planned,
        and the fewest with which the run may go on.
    moment
        The moment at which to read a grouped source, or None for the present.
    shared_target, lasting_records : bool
        `Target.shared` and `Records.lasting`.
    needs_link_lists : bool
        As in `FeedReading`.
    code, permit, generation
        As in `TemplateFingerprint`.
    now : datetime, optional
        `Records.now`.
    may_be_repeated : bool
        Whether it may be started again with no word of what was written, as Dask does when one
        of its workers dies. What has the tag is then skipped.
    calls_afresh : bool
        Whether the run is a full rebuild, and so uses no earlier run's results from the cache.
    """

    tag: Tag
    work: Sequence[Work] = field(repr=False)
    trial: int = 0
    vanished: tuple[Any, ...] = field(default=(), repr=False)
    witnesses: tuple[Any, ...] = field(default=(), repr=False)
    version: BuilderVersion | None = None
    input_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    moment: Any = None
    shared_target: bool = False
    lasting_records: bool = True
    needs_link_lists: bool = False
    code: str = ""
    permit: Permit = field(default_factory=Permit, repr=False)
    generation: str = ""
    now: datetime | None = None
    may_be_repeated: bool = False
    calls_afresh: bool = False

    def key_at(self, position: int) -> Any:
        """Return the key of the item at this position of `work`."""
        key, _, _ = self.work[position]
        return key


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The part of a chunk that one worker is to do. Items are known by their place in the chunk.

    Attributes
    ----------
    crashed : mapping
        Why each of these items took an earlier worker down. They are not run again.
    suspects : sequence of sequences
        Items that were in flight together when a worker went down. Each group is run by itself.
    on_trial : bool
        Whether no item has succeeded yet, in a chunk with a trial.
    """

    spec: TemplateSpec
    positions: Sequence[int]
    crashed: Mapping[int, str]
    suspects: Sequence[Sequence[int]]
    on_trial: bool


class ItemFailure(NamedTuple):
    """Why an item failed. `record` is its failure record, if that has been made already."""

    error: str
    traceback: str = ""
    retryable: bool = False
    record: Document | None = None

    @classmethod
    def unstorable(cls, reason: str) -> ItemFailure:
        """Describe a result that the target cannot hold."""
        return cls(f"the result cannot be stored: {reason}")

    @classmethod
    def raised(cls, error: BaseException) -> ItemFailure:
        """Describe an error that the user's function raised."""
        return cls(headline(error), user_traceback(error), retryable=True)

    @classmethod
    def of(cls, error: Exception) -> ItemFailure:
        """Describe an error that was raised on the way from an item to its encoded documents."""
        if isinstance(error, InvalidDocument):
            return cls.unstorable(headline(error))
        return cls.raised(error)


@dataclass(slots=True)
class ItemResult:
    """How an item ended, on its way to the stores.

    With a failure, the output is empty. `seconds` is the item's part of its call's time.
    """

    position: int
    stamp: Document
    output: Output
    failure: ItemFailure | None = None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ProgressNote:
    """A note from a worker to its supervisor, about the items that it has dealt with.

    Attributes
    ----------
    done, vanished : sequence of int
        Items that are settled for good, and those of them whose source has gone.
    witnesses : sequence of int
        Some of the items whose documents are now in the target.
    postponed : mapping
        Failures that are left for the next attempt.
    gave_up : str
        Why the other items are not to be tried.
    """

    counts: Counts = field(default_factory=Counts)
    done: Sequence[int] = ()
    vanished: Sequence[int] = ()
    witnesses: Sequence[int] = ()
    postponed: Mapping[int, Failure] = field(default_factory=dict)
    gave_up: str = ""
