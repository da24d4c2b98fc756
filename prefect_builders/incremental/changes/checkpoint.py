"""What a run leaves in the manifest, so that the next one can plan from change feeds.

A checkpoint makes one claim: an item is stale only if it is in the failure log, or if a feed has a
change to it after its position. The target's feed is among them. So no later write can make the
claim false, whoever makes it, and overlapping runs may save their checkpoints in any order.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Position


@dataclass(frozen=True, kw_only=True)
class Tally:
    """What a scan would count, as of a checkpoint.

    Attributes
    ----------
    items : int
        The items that have a document, or an entry in the failure log.
    orphans, left_out
        As in a report. `left_out` has a number for each source.
    """

    items: int
    orphans: int
    left_out: list[int]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A position in each change feed, and what held there. Its fields are stored in the manifest.

    Attributes
    ----------
    basis : str
        A digest of the code, the queries and the settings for which the claim was made.
    positions : list of dict
        The `role`, the `store` and the `position`, for each store that had a feed.
    logged : int
        The entries in the failure log.
    tally : Tally, optional
        None if there are items that only a scan finds, such as those that the builder drops.
    window : bytes
        If a query is a function of the time: what each source's query was, as BSON. The claim is
        made for those queries.
    unexpired_as_of : datetime, optional
        A time by which no item had expired, apart from those in the failure log.
    handovers : str
        What `handovers_of_others` gave. The tally holds only for as long as that stays the same.
    """

    basis: str
    positions: list[Document]
    logged: int
    tally: Tally | None
    window: bytes = b""
    unexpired_as_of: datetime | None = None
    handovers: str = ""

    @classmethod
    def from_stored(cls, stored: Document) -> Checkpoint | None:
        """Return the checkpoint in a manifest's `checkpoint` field, or None if that is empty."""
        if not stored:
            return None
        fields = dict(stored)
        if fields["tally"]:
            fields["tally"] = Tally(**fields["tally"])
        return cls(**fields)

    def as_stored(self) -> Document:
        # `asdict` would copy every value in the positions, which a small run would notice.
        return vars(self) | {"tally": asdict(self.tally) if self.tally else None}

    def position(self, role: str, store: str) -> Position | None:
        """Return the position in the feed of the store with this identity, if there is one."""
        for entry in self.positions:
            if entry["role"] == role and entry["store"] == store:
                position: Position = entry["position"]
                return position
        return None
