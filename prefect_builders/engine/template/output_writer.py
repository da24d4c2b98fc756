"""The writing of items' documents to the target, such that a refused document costs one item.

`ResultWriter` calls this for each batch. An *output* is all that one item gives, and a *row* is one
encoded document of it. Only a flat map's output has several rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.messages import ProgressNote
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.target.keyed import Output, Target
from prefect_builders.incremental.target.live_ids import insert_with_live_ids
from prefect_builders.incremental.target.unique_values import (
    DUPLICATE_ADVICE,
    remove_blocking_leftovers,
)
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, Refused
from prefect_builders.workers.faults import headline

Refusals = dict[int, str]
"""Why each of some outputs was refused, by the output's index in its batch."""


class _BlockedRow(NamedTuple):
    """A row that a unique index has refused, with the index of its output."""

    output_index: int
    row: Encoded
    reason: Duplicate


class OutputWriter:
    """Puts documents into the target, by itself or through the builder's own `update_targets`."""

    def __init__(
        self,
        definition: TemplateDefinition,
        lineage: Lineage,
        target: Target,
        notify: Callable[[ProgressNote], None],
    ) -> None:
        self._definition = definition
        self._lineage = lineage
        self._target = target
        self._notify = notify

    def write(self, outputs: Mapping[int, Output]) -> Refusals:
        """Write the outputs, which are given by their indexes, and say why some were refused."""
        if not outputs:
            return {}
        if "update_targets" in self._definition.overrides:
            return self._put_through_builder(list(outputs.items()))
        # The new ones go last, as the others may give up a unique value that they need.
        return self._put_all(outputs, new=False) | self._put_all(outputs, new=True)

    def _put_all(self, outputs: Mapping[int, Output], new: bool) -> Refusals:
        """Write the outputs that are new to the target, or else the others.

        A row that a unique index refuses is tried again, since another row of the batch may have
        just given up that value. If an attempt writes no row at all, the leftovers that hold the
        values are removed. If the next attempt writes none either, the rows are refused.
        """
        rows: list[Encoded] = []
        output_indexes: list[int] = []
        for index, output in outputs.items():
            if output.new is new:
                for row in output.rows:
                    rows.append(row)
                    output_indexes.append(index)
        refused: Refusals = {}
        has_made_room = False
        while True:
            blocked: list[_BlockedRow] = []
            for number, reason in self._put(rows, new).items():
                if isinstance(reason, Duplicate):
                    blocked.append(_BlockedRow(output_indexes[number], rows[number], reason))
                else:
                    refused[output_indexes[number]] = reason
            if not blocked:
                return refused
            is_stuck = len(blocked) == len(rows)
            if is_stuck and (has_made_room or not self._make_room(blocked)):
                for each in blocked:
                    refused[each.output_index] = each.reason + DUPLICATE_ADVICE
                return refused
            has_made_room = is_stuck
            rows = [each.row for each in blocked]
            output_indexes = [each.output_index for each in blocked]

    def _put(self, rows: list[Encoded], new: bool) -> Mapping[int, str]:
        """Write rows, and say why the store refused some, by their numbers."""
        try:
            if new:
                insert_with_live_ids(self._target.store, rows)
            else:
                self._target.store.put(rows, new=False)
        except Refused as error:
            return error.reasons
        return {}

    def _make_room(self, blocked: list[_BlockedRow]) -> bool:
        """Remove the leftovers that hold these rows' unique values. Return False if none does."""
        duplicates = [(each.row, each.reason) for each in blocked]
        policy = self._definition.orphan_policy
        room = remove_blocking_leftovers(self._target, self._lineage, duplicates, policy)
        self._notify(ProgressNote(counts=Counts(deleted=room.removed, moved=room.moved)))
        return room.was_made

    def _put_through_builder(self, outputs: Sequence[tuple[int, Output]]) -> Refusals:
        """Call `update_targets`. If it refuses a document, halve the batch to find out which."""
        documents = [document for _, output in outputs for document in output.documents]
        try:
            self._definition.builder.update_targets([dict(document) for document in documents])
        except InvalidDocument as error:
            if not self._definition.idempotent:
                raise
            if len(outputs) == 1:
                return {index: headline(error) for index, _ in outputs}
            middle = len(outputs) // 2
            refused = self._put_through_builder(outputs[:middle])
            return refused | self._put_through_builder(outputs[middle:])
        self._target.restore_marks(documents)
        return {}
