"""The marks for a template whose three methods are called directly, and not by a planned run.

That happens when a user calls `get_items`, `process_item` and `update_targets` in a loop, and when
the template is run as a hand-written builder. The results must still get their marks, so
`Template.get_items` and `Template.update_targets` share an `ItemsInHand`.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.options import Options
from prefect_builders.engine.shapes.shape import is_failure_record
from prefect_builders.engine.template.planning import planned
from prefect_builders.incremental import expiry, marks
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.pages import grouper
from prefect_builders.skip import SKIP
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, order_key


class ItemsInHand:
    """Keeps the mark of each item that was given out, until its result comes back."""

    def __init__(self) -> None:
        self._marks: dict[Any, Document] = {}
        self._skipped: list[Any] = []

    def stale_items(self, template: TemplateDefinition) -> Iterator[Any]:
        """Plan, and yield the stale items.

        Items whose documents have no mark are among them, as nothing says what code built those.
        """
        with planned(template, Options()) as plan:
            findings = plan.findings
            mark = marks.new_mark(plan.tag, template.version)
            # `expires` is not called here. The mark expires at once, so that the next run calls it.
            if template.expires is not None:
                expiry.note_expiry(mark, expiry.as_stored(plan.records.now))
            template.builder.total = len(findings.work) + len(findings.kept)
            for page in grouper(chain(findings.work, findings.kept), template.chunk_size):
                wanted = [(key, hint) for key, _, hint in page]
                for key, stamp, item, _ in plan.records.lineage.read(wanted):
                    if plan.records.target.keyed_by_item:
                        self._marks[order_key(key)] = mark | dict(stamp)
                    yield item

    def note_skipped(self, key: Any) -> None:
        """Remember that an item is to have no document, if it is one that was given out."""
        if self._marks.pop(order_key(key), None):
            self._skipped.append(key)

    def delete_skipped(self, target: Store) -> None:
        """Delete the documents of the items for which the function has returned `SKIP`."""
        if self._skipped:
            target.delete(self._skipped)
            self._skipped = []

    def to_write(self, results: list[Any], target: Target) -> list[Any]:
        """Return the marked results, without failure records that would replace good documents."""
        failed = [target.key_of(result) for result in results if is_failure_record(result)]
        lacking = set(map(order_key, target.lacking_a_result(failed) if failed else ()))
        written = []
        for result in results:
            if result is SKIP:
                continue
            key = order_key(target.key_of(result)) if isinstance(result, dict) else None
            mark = self._marks.pop(key, None)
            if not is_failure_record(result):
                written.append(result | {marks.FIELD: mark} if mark else result)
            elif key in lacking and target.admits(result):
                written.append(result)
        return written
