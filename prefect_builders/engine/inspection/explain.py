"""The `explain` command: following an item from builder to builder, up a pipeline.

`readings_of` turns the typed text into the keys that it may mean. `explain` then plans each
builder, the last one first, and explains the items with those keys. The source documents of each
are looked for in the builders before it. `reasons.py` puts one item's state into words.
"""

from __future__ import annotations

import ast
import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from bson import ObjectId
from bson.errors import InvalidId

from prefect_builders.engine.checks import why_held
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection import reasons
from prefect_builders.engine.inspection.reasons import Explanation, Facts, explanation, is_leaving
from prefect_builders.engine.options import Options
from prefect_builders.engine.stages import templates_of
from prefect_builders.engine.template.planning import RunPlan, planned
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.target.enriched import with_results
from prefect_builders.pages import grouper
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.encoding import parse_json
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, order_key

MAX_FOLLOWED = 5
PAGE = 200

_READINGS: list[Callable[[str], Any]] = [
    str,
    parse_json,
    ObjectId,
    UUID,
    lambda text: to_datetime(text) if "-" in text[1:] else text,
    lambda text: ast.literal_eval(text) if text[:1] == "'" else text,  # as our own output has it
    lambda text: json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")),
]


def readings_of(text: str) -> list[Any]:
    """Return each key that the text may stand for.

    `3` is a number or text, and 24 digits may be an ObjectId.
    """
    keys = {}
    for read in _READINGS:
        with suppress(ValueError, SyntaxError, OverflowError, InvalidId, InvalidDocument):
            key = read(text)
            if key is not None and not isinstance(key, list) and show_key(key):
                keys[order_key(key)] = key
    return list(keys.values())


def explain(
    builders: Mapping[str, object], keys: Sequence[Any], awaiting: Container[str] = ()
) -> list[Explanation]:
    """Explain each item with one of these keys, and the items that it is built from.

    The last builder comes first.

    `builders` are templates, in the order of a run. `awaiting` names those with a source that an
    earlier step is yet to write. For any other, a missing source is an error.
    """
    trail = _Trail()
    for name, builder in reversed(list(builders.items())):
        definition = define(builder)
        for stage, options in reversed(templates_of(definition, Options())):
            unbuilt = stage.awaits_upstream() or name in awaiting
            with planned(stage, options, sources_may_be_missing=unbuilt) as plan:
                trail.visit(name + stage.name.removeprefix(definition.name), plan, keys)
    return trail.found


class _Trail:
    """Collects explanations, going from the last builder of a pipeline to the first.

    An item's *readers* are the items downstream that are built from it.
    """

    def __init__(self) -> None:
        self.found: list[Explanation] = []
        # For each store, the keys of the documents that each explained item is built from.
        self._inputs = defaultdict[str, list[tuple[Explanation, list[Any]]]](list)
        self._readers: dict[int, list[Explanation]] = {}

    def visit(self, name: str, plan: RunPlan, typed: Sequence[Any]) -> None:
        """Explain one builder's items that have a typed key, or that an explained item reads."""
        target = plan.records.target
        keys = _by_order([*typed, *_items_of(plan, typed)])
        always_shown = set(keys)
        readers = defaultdict[Any, list[Explanation]](list)
        for reader, inputs in self._inputs[target.store.identity]:
            items = _by_order(inputs if target.keyed_by_item else _items_of(plan, inputs))
            keys |= items
            if len(items) == 1:
                always_shown.update(items)
            for place in items:
                readers[place].append(reader)
        held = why_held(plan.records.definition)
        others = 0
        for each, settled, inputs_by_store in _explained(plan, list(keys.values()), typed):
            place = order_key(each.key)
            # Of a large group's members, only the first few that need attention are shown.
            if place not in always_shown:
                if settled:
                    continue
                others += 1
                if others > MAX_FOLLOWED:
                    continue
            each.builder = name
            self._readers[id(each)] = readers[place]
            each.reasons += held
            self.found.append(each)
            if not settled:
                self._tell_readers(each, f"it waits on {name} {show_key(each.key)}")
            for store, inputs in inputs_by_store:
                self._inputs[store.identity].append((each, inputs))

    def _tell_readers(self, item: Explanation, reason: str) -> None:
        """Add the reason to every item downstream. One that was up to date is now waiting."""
        for reader in self._readers[id(item)]:
            if reason not in reader.reasons:
                reader.reasons.append(reason)
                if reader.state == "up to date":
                    reader.state = "waiting"
                self._tell_readers(reader, reason)


def _by_order(keys: Sequence[Any]) -> dict[Any, Any]:
    """Return the keys by their `order_key`, which can be hashed whatever a key's type."""
    return {order_key(key): key for key in keys}


def _items_of(plan: RunPlan, keys: Sequence[Any]) -> list[Any]:
    """Return the keys of the items that made the target's documents with these keys.

    The two kinds of key differ for a flat map, where one item makes several documents.
    """
    target = plan.records.target
    found = target.store.fetch(keys, None, [marks.FIELD])
    return [key for document, _ in found if (key := target.item_of(document)) is not None]


def _explained(
    plan: RunPlan, keys: list[Any], typed: Sequence[Any]
) -> Iterator[tuple[Explanation, bool, list[tuple[Store, list[Any]]]]]:
    """Yield each item's explanation, whether it is settled, and its input keys by store.

    An item is *settled* if nothing downstream has to wait for it.
    """
    records = plan.records
    lineage = plan.records.lineage
    wanted = _by_order(keys)
    to_build = {place for key, _, _ in plan.findings.work if (place := order_key(key)) in wanted}
    hints = {order_key(key): (key, hint) for key, _, hint in lineage.current(keys)}
    for page in grouper(keys, PAGE):
        made = [hints[place] for place in map(order_key, page) if place in hints]
        read = {
            # An item is shown at once, as it may be a stream.
            order_key(key): (stamp, reasons.shown(item), problem)
            for key, stamp, item, problem in lineage.read_to_build(made)
        }
        entries = {
            order_key(entry["key"]): entry for entry in records.failure_log.entries_for(page)
        }
        documents = _stored_documents(plan, page)
        for place, key in _by_order(page).items():
            stamp, item, problem = read.get(place, ({}, None, ""))
            stored = documents[place]
            facts = Facts(key, stamp, stored, entries.get(place), place in to_build, item, problem)
            if stamp:
                found = explanation(records, facts)
                inputs = _inputs_of(plan, *hints[place], stamp)
                yield found, found.state == "up to date", list(inputs)
            elif any(marks.owner_of(document) == records.target.owner for document in stored):
                yield explanation(records, facts), not is_leaving(records, facts), []
            elif place in _by_order(typed) and (why := _why_left_out(plan, key)):
                yield Explanation("", key, "left out", [why]), False, []


def _stored_documents(plan: RunPlan, keys: list[Any]) -> defaultdict[Any, list[Document]]:
    """Return the items' documents, with the marks and the tags that are in force."""
    target = plan.records.target
    whole = with_results(target, target.renewed_documents(keys))
    found = sorted(whole, key=lambda pair: order_key(pair[0]))
    rows = ((key, document, marks.tag_of(document)) for key, document in found)
    documents = defaultdict[Any, list[Document]](list)
    for key, document, tag in target.confirmations.applied(rows, plan.tag):
        if tag:
            document[marks.FIELD]["tag"] = tag
        documents[order_key(key)].append(document)
    return documents


def _inputs_of(
    plan: RunPlan, key: Any, hint: Any, stamp: Document
) -> Iterator[tuple[Store, list[Any]]]:
    """Yield each store that an item is built from, with the keys of its documents there."""
    lineage = plan.records.lineage
    lookups = plan.records.definition.lookups
    yield from ((source.store, lineage.source_keys(key, hint)) for source in lineage.sources)
    for name, answer in answers_of(stamp).items():
        store = as_store(lookups[name].store)
        found = answer if isinstance(answer, list) else [answer]
        yield store, [get_path(document, store.key) for document in found if document]


def _why_left_out(plan: RunPlan, key: Any) -> str:
    """Say why the source document with this key makes no item, or return ""."""
    for source in plan.records.lineage.sources:
        for document, _ in source.store.fetch([key], None, marks.STATE_FIELDS):
            if not marks.is_live(document):
                what = "a failure record" if marks.is_failure(document) else "an orphan"
                return f"its document in {source.store.name} is {what}"
            if not source.present([key]):
                return f"its document in {source.store.name} does not match the builder's query"
    return ""
