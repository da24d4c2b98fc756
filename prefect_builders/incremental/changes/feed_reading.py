"""What a builder's change feeds have said at the start of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from prefect_builders.incremental.changes.checkpoint import Checkpoint, Tally
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Feed, Position

# About how long a scan takes: at the least, and for each item.
LEAST_SECONDS = 0.2
SECONDS_PER_ITEM = 30e-6
LINK_LISTS_ROLE = "link lists"


class FeedStart(NamedTuple):
    """Where one store's feed stood when the run began."""

    role: str
    store: Store
    feed: Feed
    position: Position
    is_target: bool


@dataclass
class FeedReading:
    """What the feeds say, and how the run has to find its candidates as a result.

    Attributes
    ----------
    basis, window, handovers
        As in `Checkpoint`, for this run.
    before : Checkpoint, optional
        The checkpoint that the last run left.
    feed_starts : list of FeedStart
        Where each feed stood when this run began.
    changed : dict
        The number of documents that each store's feed has named, by the store's role.
    only_edited : set of str
        The roles of the stores in which no document was inserted or deleted.
    feedless : bool
        Whether a source or the target has no feed, so that only their content shows every edit.
    needs_link_lists : bool
        Whether the builder has look-ups, and a feed for every store. Only then are lists stored.
    by_content : bool
        Whether a scan compares digests of content, in place of the sources' dates.
    touched : dict
        The keys of the items that changes in the followed stores concern, by their `order_key`.
    content_keys : dict
        The keys of the items to compare by content, in the same form.
    scan_because : str
        Why the candidates come from a scan. Empty if they are `touched` and the failed items.
    compare_all_because : str
        Why every item is compared by content. Empty if only `content_keys` are.
    lost : bool
        Whether a feed no longer has the position that the checkpoint names.
    explains_sources : bool
        Whether `touched` has every item that the sources made stale. Any other fault in the
        target is then someone's edit.
    """

    basis: str
    before: Checkpoint | None
    feed_starts: list[FeedStart] = field(default_factory=list)
    changed: dict[str, int] = field(default_factory=dict)
    only_edited: set[str] = field(default_factory=set)
    feedless: bool = False
    needs_link_lists: bool = False
    by_content: bool = False
    touched: dict[Any, Any] = field(default_factory=dict)
    content_keys: dict[Any, Any] = field(default_factory=dict)
    window: bytes = b""
    handovers: str = ""
    scan_because: str = ""
    compare_all_because: str = ""
    lost: bool = False
    explains_sources: bool = True

    @property
    def tally(self) -> Tally | None:
        return self.before.tally if self.before else None

    @property
    def unexpired_as_of(self) -> datetime | None:
        """A time by which no item had expired, if the run can go by its checkpoint."""
        return self.before.unexpired_as_of if self.before and not self.scan_because else None

    @property
    def known_items(self) -> int:
        """The number of items at the last checkpoint, or 0 if that is not known."""
        return self.tally.items if self.tally else 0

    @property
    def seconds(self) -> float:
        """How long a feed may take, before a scan would have been quicker."""
        return max(LEAST_SECONDS, SECONDS_PER_ITEM * self.known_items)

    @property
    def method(self) -> str:
        """The way that planning took, and why, in words for users."""
        if self.compare_all_because:
            return f"compared everything by content, because {self.compare_all_because}"
        if self.by_content:
            return f"scanned by content, because {self.scan_because}"
        if self.scan_because:
            return f"scanned by last_updated, because {self.scan_because}"
        count = sum(count for role, count in self.changed.items() if role != LINK_LISTS_ROLE)
        documents = "document" if count == 1 else "documents"
        return f"read the change feeds: {count:,} changed {documents}"

    def scan(self, because: str, *, sources_known: bool = False) -> None:
        """Have the run scan. `sources_known` says that `touched` is complete all the same."""
        self.scan_because = self.scan_because or because
        self.explains_sources &= sources_known

    def compare_all(self, because: str, *, sources_known: bool = False) -> None:
        """Have the run scan, and compare every item by content."""
        self.compare_all_because = self.compare_all_because or because
        self.scan(because, sources_known=sources_known)
