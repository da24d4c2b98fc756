"""Taking orphans through a swap as a run in place would, because no build can make one again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.incremental import marks
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy, copy_out
from prefect_builders.pages import pages
from prefect_builders.releases.carried import insert_missing
from prefect_builders.releases.departures import Departures, present_lineage, records_in
from prefect_builders.releases.survey import SurveyedTemplate
from prefect_builders.releases.target import generations_of, key_rows
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, order_key

_KEPT_ORPHANS: Document = {marks.TAG: {"$regex": ":(orphan|archived)$"}}


def carry_unknown_items(
    live: SurveyedTemplate, staged: SurveyedTemplate, departures: Departures
) -> None:
    """Give the staged target what only the live one knows, if the builder keeps its orphans.

    The source of an item may have come and gone since the staging. The next run on the staged
    target then keeps it, and rebuilds any other.
    """
    if staged.definition.orphan_policy.removes or live.before.keys != staged.now.keys:
        return
    with closing(_target_of(live)) as old, closing(_target_of(staged)) as new:
        _carry_last_versions(live.definition, old, new, departures)
        for keys in pages(_keys_only_in(old, new)):
            _copy_items(old, new, keys)


def save_removed_orphans(live: SurveyedTemplate, staged: SurveyedTemplate) -> None:
    """Put in `<target>._removed` the items that a swap would take away, if orphans belong there."""
    moves_orphans = staged.definition.orphan_policy is OrphanPolicy.MOVE
    if not moves_orphans or live.before.keys != staged.now.keys:
        return
    with closing(_target_of(live)) as old, closing(_target_of(staged)) as new:
        _save_what_goes(old, new)


def carry_orphans_back(definition: TemplateDefinition, number: int, departures: Departures) -> None:
    """Give a previous generation the orphans that a builder keeps, marked as such or not yet.

    The other items that it lacks go to `<target>._removed`, as their sources may be deleted before
    the earlier code has built them.
    """
    store = definition.target
    with closing(generations_of(store).open(number)) as previous:
        if owner := _owner_in_both(definition.name, store, previous):
            with closing(definition.new_target()) as old, closing(type(old)(previous)) as new:
                old.owner = owner
                new.owner = owner
                _carry_last_versions(definition, old, new, departures)
                _save_what_goes(old, new)
        insert_missing(previous, store.query(_KEPT_ORPHANS))


def _save_what_goes(old: Target, new: Target) -> None:
    """Copy the results that only `old` has to `<target>._removed`."""
    for keys in pages(_keys_only_in(old, new)):
        if results := _own_results(old, keys):
            copy_out(old, results)


def _target_of(phase: SurveyedTemplate) -> Target:
    target = phase.definition.new_target()
    target.owner = phase.before.owner
    return target


def _owner_in_both(name: str, live: Store, previous: Store) -> str:
    """Return a builder's id, if it has the same sources, queries and keys in both generations."""
    earlier = {(each.owner, each.scope_digest, *each.keys) for each in records_in(previous)}
    for record in records_in(live):
        is_alike = (record.owner, record.scope_digest, *record.keys) in earlier
        if is_alike and record.name == name:
            return record.owner
    return ""


def _carry_last_versions(
    definition: TemplateDefinition, old: Target, new: Target, departures: Departures
) -> None:
    """Copy each item whose source is gone, unless `new` has built it from the same input."""
    lineage = present_lineage(definition)
    if lineage is None:
        return  # A source that is new in this release has lost nothing.
    stranded = departures.stranded(lineage)
    for keys in pages(_keys_with_other_input(old, new)):
        results = _own_results(old, keys)
        gone = lineage.absent(results)
        regrouped = set(map(order_key, lineage.superseded(gone, old.store)))
        orphans = [key for key in gone if order_key(key) not in regrouped]
        orphans += [key for key in results if order_key(key) in stranded]
        if orphans:
            new.delete(_own_keys(new, orphans))
            _copy_items(old, new, orphans)


def _keys_only_in(old: Target, new: Target) -> Iterator[Any]:
    """Yield the items that have documents in `old`, and nothing in `new`."""
    pairs = side_by_side(_item_rows(old), _item_rows(new))
    for keys in pages(in_old[0] for in_old, in_new in pairs if in_old and not in_new):
        with_placeholders = {order_key(row[0]) for row in new.built_for(keys)}
        yield from (key for key in keys if order_key(key) not in with_placeholders)


def _item_rows(target: Target) -> Iterator[tuple[Any, ...]]:
    """Yield a row that starts with the key of each item that has documents, in order."""
    if not target.keyed_by_item:
        return target.built()
    return key_rows(target.store)  # Without the marks, a scan takes a third of the time.


def _keys_with_other_input(old: Target, new: Target) -> Iterator[Any]:
    """Yield the items of `old` that `new` lacks, or has built from another revision."""
    for in_old, in_new in side_by_side(old.built(), new.built()):
        if in_old and not (in_new and in_new[1] == in_old[1]):
            yield in_old[0]


def _own_keys(target: Target, keys: list[Any]) -> list[Any]:
    """Return those of the items for which the builder has a document or a placeholder."""
    found = target.documents(keys, [marks.TAG])
    own = {order_key(key) for key, each in found if marks.owner_of(each) == target.owner}
    return [key for key in keys if order_key(key) in own]


def _own_results(target: Target, keys: list[Any]) -> list[Any]:
    """Return those of the items that are the builder's, and are more than a failure record."""
    failed = set(map(order_key, target.lacking_a_result(keys)))
    return [key for key in _own_keys(target, keys) if order_key(key) not in failed]


def _copy_items(old: Target, new: Target, keys: list[Any]) -> None:
    documents = (document for _, document in old.documents(keys))
    own = (each for each in documents if marks.owner_of(each) == old.owner)
    insert_missing(new.store, (each for each in own if not marks.is_placeholder(each)))
