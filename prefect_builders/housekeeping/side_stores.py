"""Every kind of store that lies beside a target, and what it may go on holding.

One rule holds for all of them: after `prune`, none has anything of an item that is gone. A new kind
of side store must be listed here, and a test fails until it is.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from prefect_builders.calls import cache, usage
from prefect_builders.calls.helpers import uses
from prefect_builders.engine.ready_checks import NOTES_SUFFIX
from prefect_builders.housekeeping import trimming
from prefect_builders.incremental import failures, ledger, marks
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.reads import file_log
from prefect_builders.incremental.target import confirmations, link_lists, orphans, renewals, skips
from prefect_builders.mapreduce import partials
from prefect_builders.mapreduce.pairs import PAIRS_PREFIX
from prefect_builders.releases import record as releases
from prefect_builders.stores import Store
from prefect_builders.stores.adapters import intents
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import LIVE


@dataclass(frozen=True)
class SideStore:
    """One kind of side store.

    Attributes
    ----------
    title : str
        What to call it in a message.
    key : str, optional
        Its key field. None means the target's.
    trim : callable, optional
        Removes what one builder no longer needs, and returns the number of documents. It is None
        if the store holds nothing from any item, or if every run removes what is gone.
    """

    suffix: str
    title: str
    key: str | None = None
    trim: Callable[[trimming.Trimming, Store], int] | None = None

    def beside(self, target: Store) -> Store:
        return target.sibling(self.suffix, self.key or target.key)


SIDE_STORES = (
    SideStore(orphans.SUFFIX, "the removed orphans", None, trimming.removed_orphans),
    SideStore(failures.SUFFIX, "the failure log", failures.KEY, trimming.entries_of_gone_items),
    # The uses come before the cache, because they say which results are needed.
    SideStore(uses.SUFFIX, "the uses of cached results", uses.KEY, trimming.entries_of_gone_items),
    SideStore(cache.SUFFIX, "the cache", cache.KEY, trimming.unneeded_results),
    SideStore(renewals.SUFFIX, "the renewed marks", None, trimming.renewals_of_gone_items),
    SideStore(confirmations.SUFFIX, "the confirmed marks", "_id", trimming.confirmed_gone_items),
    # A run keeps these right.
    SideStore("_sources", "the marks of items without outputs"),
    SideStore(skips.SUFFIX, "the marks of skipped items"),
    SideStore("_marks", "the copies of rows and the marks"),
    SideStore(link_lists.SUFFIX, "the lists of links", link_lists.KEY),
    SideStore(NOTES_SUFFIX, "the notes of checks", "_id"),
    SideStore(intents.SUFFIX, "the unfinished writes", intents.KEY),
    # `ledgers.py` trims this one, which knows builders by name.
    SideStore(ledger.SUFFIX, "the ledger", ledger.KEY),
    # These hold nothing from any item.
    SideStore(usage.SUFFIX, "the use of limits", usage.KEY),
    SideStore(file_log.SUFFIX, "the record of files", file_log.KEY),
    SideStore(releases.SUFFIX, "the record of releases", releases.KEY),
    SideStore("_sink", "the record of the sink", "entry"),
    # This is last, so that a `retire` which is cut short can be run again.
    SideStore(manifest.SUFFIX, "the manifest", manifest.KEY),
)


def stores_of_map_reduce(target: Store, pairs_suffix: str) -> tuple[Store, Store]:
    """Return a map-reduce's pairs, which are a target in turn, and its partial results."""
    pairs = target.sibling(pairs_suffix, "_id")
    return pairs, target.sibling(partials.suffix_beside(pairs_suffix), partials.KEY)


def pairs_suffixes(target: Store) -> list[str]:
    """Return the suffix of each store of pairs that lies beside a target."""
    suffixes = {suffix.partition(".")[0] for suffix in target.side_suffixes()}
    return sorted(suffix for suffix in suffixes if suffix.startswith(PAIRS_PREFIX))


def owned_by(owner: str) -> Document:
    """Return a query for one builder's documents in any side store.

    A document names its builder in its mark, or in `owner`. That may go on after a slash.
    """
    pattern = f"^{re.escape(owner)}(/|$)"
    return {"$or": [{"owner": {"$regex": pattern}}, marks.owned_by(owner)]}


def owners_in(store: Store) -> set[str]:
    """Return the ids of the builders that have documents in a side store."""
    owners = set()
    for document in store.query(None, ["owner", marks.TAG]):
        if marks.tag_of(document):
            owners.add(marks.owner_of(document))
        elif isinstance(document.get("owner"), str):
            owners.add(document["owner"].partition("/")[0])
    return owners


def drop(store: Store) -> None:
    """Remove a side store, or else empty it if its kind of store cannot be removed."""
    if generations := store.generations():
        generations.drop(LIVE)
    else:
        store.remove_docs({})
