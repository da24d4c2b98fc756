"""Taking orphans through a swap as a run in place would, because no build can make one again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy, copy_out
from prefect_builders.pages import pages
from prefect_builders.releases.carried import insert_missing
from prefect_builders.releases.survey import SurveyedTemplate
from prefect_builders.releases.target import generations_of
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, order_key

_KEPT_ORPHANS: Document = {marks.TAG: {"$regex": ":(orphan|archived)$"}}


def carry_unknown_items(live: SurveyedTemplate, staged: SurveyedTemplate) -> None:
    """Give the staged target what only the live one knows, if the builder keeps its orphans.

    The source of an item may have come and gone since the staging. The next run on the staged
    target then keeps it, and rebuilds any other.
    """
    if staged.definition.orphan_policy.removes or live.before.keys != staged.now.keys:
        return
    with closing(_target_of(live)) as old, closing(_target_of(staged)) as new:
        _carry_last_versions(live.definition, old, new)
        for keys in pages(_keys_only_in(old, new)):
            _copy_items(old, new, keys)


def save_removed_orphans(live: SurveyedTemplate, staged: SurveyedTemplate) -> None:
    """Put in `<target>._removed` the items that a swap would take away, if orphans belong there."""
    moves_orphans = staged.definition.orphan_policy is OrphanPolicy.MOVE
    if not moves_orphans or live.before.keys != staged.now.keys:
        return
    with closing(_target_of(live)) as old, closing(_target_of(staged)) as new:
        for keys in pages(_keys_only_in(old, new)):
            if orphans := _own_results(old, keys):
                copy_out(old, orphans)


def carry_orphans_back(definition: TemplateDefinition, number: int) -> None:
    """Give a previous generation the orphans that a builder keeps, marked as such or not yet."""
    store = definition.target
    with closing(generations_of(store).open(number)) as previous:
        if owner := _owner_in_both(definition.name, store, previous):
            with closing(definition.new_target()) as old, closing(type(old)(previous)) as new:
                old.owner = owner
                new.owner = owner
                _carry_last_versions(definition, old, new)
        insert_missing(previous, store.query(_KEPT_ORPHANS))


def _target_of(phase: SurveyedTemplate) -> Target:
    target = phase.definition.new_target()
    target.owner = phase.before.owner
    return target


def _owner_in_both(name: str, live: Store, previous: Store) -> str:
    """Return a builder's id, if it has the same sources, queries and keys in both generations."""
    earlier = {(each.owner, each.scope_digest, *each.keys) for each in _records_in(previous)}
    for record in _records_in(live):
        is_alike = (record.owner, record.scope_digest, *record.keys) in earlier
        if is_alike and record.name == name:
            return record.owner
    return ""


def _records_in(target: Store) -> list[manifest.Manifest]:
    with closing(target.sibling(manifest.SUFFIX, manifest.KEY)) as store:
        return manifest.read_manifests(store)


def _carry_last_versions(definition: TemplateDefinition, old: Target, new: Target) -> None:
    """Copy each item whose source is gone, unless `new` has built it from the same input."""
    lineage = definition.new_lineage()
    lineage.set_time(present.now())
    for source in lineage.sources:
        source.store.connect_without_creating()
    if not all(source.store.exists() for source in lineage.sources):
        return  # A source that is new in this release has lost nothing.
    for keys in pages(_keys_with_other_input(old, new)):
        gone = lineage.absent(_own_results(old, keys))
        regrouped = set(map(order_key, lineage.superseded(gone, old.store)))
        if orphans := [key for key in gone if order_key(key) not in regrouped]:
            new.delete(_own_keys(new, orphans))
            _copy_items(old, new, orphans)


def _keys_only_in(old: Target, new: Target) -> Iterator[Any]:
    for in_old, in_new in side_by_side(old.built(), new.built()):
        if in_old and not in_new:
            yield in_old[0]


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
