"""Noticing that another run of a watched builder has ended. It may have replaced newer results."""

from __future__ import annotations

import threading
from contextlib import closing, suppress

from prefect_builders.errors import BuildersError
from prefect_builders.incremental.manifest.record import KEY, SUFFIX, Manifest, stored_manifest
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Feed, Subscription


class OtherRuns:
    """Compares the builder's record in the manifest with the one that the last round found.

    If the manifest's feed takes subscriptions, the record is read only after it has changed.
    """

    def __init__(self) -> None:
        self._seen: tuple[Store, Manifest] | None = None
        self._subscription: Subscription | None = None
        self._should_subscribe = False
        self._has_changed = threading.Event()

    def forget(self) -> None:
        self._seen = None

    def look_out_after(self, target: Store, before: Manifest) -> None:
        """Note the record that a round has found beside its target."""
        self._seen = (target, before)
        self._should_subscribe = True
        self._has_changed.set()

    def one_has_ended(self) -> bool:
        """Say whether another run has ended since the last round began."""
        if not self._seen or (self._is_subscribed and not self._has_changed.is_set()):
            return False
        target, before = self._seen
        with suppress(BuildersError), closing(target.sibling(SUFFIX, KEY)) as manifests:
            if self._should_subscribe and not self._is_subscribed:
                self._subscribe(manifests)
            now = self._read(manifests, before.owner) or before
            return not now.writing and (before.writing or now.writer != before.writer)
        return False

    def _read(self, manifests: Store, owner: str) -> Manifest | None:
        self._has_changed.clear()  # first, so that a change during the read is not lost
        try:
            record, _ = stored_manifest(manifests, owner)
        except BuildersError:
            self._has_changed.set()
            raise
        return record

    @property
    def _is_subscribed(self) -> bool:
        return bool(self._subscription and not self._subscription.has_ended)

    def _subscribe(self, manifests: Store) -> None:
        self._should_subscribe = False  # A store that cannot is asked only once for each round.
        feed = manifests.feed()
        if isinstance(feed, Feed):
            self._subscription = feed.subscribe(self._has_changed.set)

    def close(self) -> None:
        if self._subscription:
            self._subscription.end()
