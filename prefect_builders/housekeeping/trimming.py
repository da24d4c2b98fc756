"""The ways in which `prune` trims one builder's part of a side store.

`SIDE_STORES`, in `side_stores.py`, names one of these functions for each kind of store that needs
trimming. Each removes documents, and returns how many documents or keys it has removed.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.template import cache_upkeep
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.incremental import marks
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.gone_items import forget_gone_items, gone_among
from prefect_builders.incremental.target import confirmations
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, order_key


@dataclass(frozen=True)
class Trimming:
    """A template that is being pruned. History from the time `before` on is kept."""

    definition: TemplateDefinition
    plan: RunPlan
    before: datetime | None

    @property
    def owner(self) -> str:
        return self.plan.tag.owner


def remove(store: Store, criteria: Document) -> int:
    """Remove the documents that match, and return their number."""
    count = store.count(criteria)
    if count:
        store.remove_docs(criteria)
    return count


def dated_before(before: datetime | None) -> Document:
    """Return a query for the documents of a side store that were put there before this time."""
    if before is None:
        return {}
    later = {"$gte": before}
    return {"$nor": [{f"{marks.FIELD}.orphaned": later}, {"at": later}]}


def removed_orphans(trimming: Trimming, store: Store) -> int:
    """Remove the builder's orphans, and those that maggma built, which have no owner."""
    own_or_nobodys = [marks.owned_by(trimming.owner), {marks.TAG: {"$exists": False}}]
    return remove(store, {"$or": own_or_nobodys, **dated_before(trimming.before)})


def entries_of_gone_items(trimming: Trimming, store: Store) -> int:
    """Remove the builder's entries whose `key` is that of an item which no longer exists."""
    return forget_gone_items(trimming.plan.records, store, {"owner": trimming.owner}, "key")


def unneeded_results(trimming: Trimming, store: Store) -> int:
    """Remove the cached results that no present item would use."""
    if not store.query_one({"owner": trimming.owner}, [store.key]):
        return 0  # This spares reading the sources.
    if trimming.plan.records.has_new_fingerprint:
        return 0  # The results that are in use would all look like another version's.
    return cache_upkeep.prune(trimming.definition, trimming.plan, trimming.before)


def renewals_of_gone_items(trimming: Trimming, store: Store) -> int:
    """Remove the renewed marks of the items that no longer exist."""
    records = trimming.plan.records
    own = marks.owned_by(trimming.owner)
    return forget_gone_items(records, store, own, records.target.item_field)


def confirmed_gone_items(trimming: Trimming, store: Store) -> int:
    """Take the keys of gone items out of the confirmations, each of which lists many keys."""
    records = trimming.plan.records
    removed = 0
    ids = [document[store.key] for document in store.query({"owner": trimming.owner}, [store.key])]
    for confirmation_id in ids:
        for confirmation, _ in list(store.fetch([confirmation_id])):
            groups = checked(confirmation, store.name, confirmations.FORMAT)["items"]
            gone = gone_among(records, [key for group in groups for key in group["keys"]])
            if gone:
                kept = {
                    group["over"]: [key for key in group["keys"] if order_key(key) not in gone]
                    for group in groups
                }
                records.target.confirmations.add(confirmation["tag"], kept)
                store.delete([confirmation_id])
                removed += len(gone)
    return removed
