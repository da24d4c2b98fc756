"""The version of a store that a builder's code reads: a digest of all its documents.

`tracking.py` puts the digest into the fingerprint. Computing it reads the whole store, so the
recorded version is reused for as long as the store's change feed shows no change.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Changes, NoFeed, Position, PositionLost

FEED_SECONDS = 5


@dataclass(frozen=True)
class Version:
    """The state of a store that the code reads, as the manifest records it.

    Attributes
    ----------
    store : str
        The store's identity.
    position : dict, optional
        A place in its change feed at which it had that `digest`.
    disturbed : str
        The last run during which it changed. That run's results may come from any state in
        between, so they must not pass for current even if the change is undone.
    in_use : bool
        The run that recorded it has not ended, and so has not looked for such a change.
    """

    store: str
    digest: str
    position: Position | None = None
    disturbed: str = ""
    in_use: bool = False


def version_of(store: Store, before: Version | None) -> Version:
    """Return the store's present version. `before` is the one that was recorded last."""
    if before and (position := _position_if_quiet(store, before)):
        return replace(before, position=position, in_use=False)
    now = _read_version(store)
    if not before:
        return now
    # The last run has not ended, so the change may have come while that run was reading.
    if before.in_use and (before.position or before.digest != now.digest):
        return replace(now, disturbed=hashed([before.disturbed, before.digest], 8))
    return replace(now, disturbed=before.disturbed)


def _read_version(store: Store) -> Version:
    """Digest the whole store, and note where its change feed stood before the reading began."""
    feed = store.feed()
    if isinstance(feed, NoFeed):
        return Version(store.identity, _digest(store))
    start = feed.now()
    digest = _digest(store)
    confirmed = feed.confirm(start)
    position = None if isinstance(confirmed, PositionLost) else confirmed
    return Version(store.identity, digest, position)


def has_changed(store: Store, since: Version) -> bool:
    """Say whether the store may have changed since it had this version."""
    if since.position:
        return not _position_if_quiet(store, since)
    return _digest(store) != since.digest


def _position_if_quiet(store: Store, since: Version) -> Position | None:
    """Return the feed's present position if it shows no change since that version, or None."""
    if not since.position:
        return None
    feed = store.feed()
    if isinstance(feed, NoFeed):
        return None
    changes = feed.read(since.position, 0, FEED_SECONDS)
    if not (isinstance(changes, Changes) and changes.complete and not changes.ids):
        return None
    confirmed = feed.confirm(changes.position)
    return None if isinstance(confirmed, PositionLost) else confirmed


def _digest(store: Store) -> str:
    """Return a digest of all of a store's documents, whatever their order."""
    left_out = marks.BOOKKEEPING
    if not store.shared and store.key != "_id":
        # A store that lives in one process is filled afresh in each, with new `_id`s.
        left_out = marks.NOT_CONTENT
    documents = map(store.as_stored, store.query())
    total = sum(int(marks.content_digest(document, left_out), 16) for document in documents)
    return f"{total % 2**64:016x}"
