"""Finding the results that the target already holds, so that their documents are not written."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import (
    digest_of,
    has_id_of,
    mark_of,
    result_digest,
    tag_if_repeated,
)
from prefect_builders.incremental.target.keyed import Output, Target
from prefect_builders.incremental.target.new_marks import MarkChange, NewMarks
from prefect_builders.incremental.target.renewals import in_force
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import equality_key


class EqualResults:
    """Compares one batch of outputs, which are given by their indexes, with the stored documents.

    The documents themselves are compared, and not only their marks, so an edit by hand is undone.
    Write `differing`, and then call `record`.

    Attributes
    ----------
    differing : dict
        The outputs that have to be written. Of a flat map's, only the rows that differ are left.
    """

    def __init__(self, target: Target, outputs: Mapping[int, Output]) -> None:
        self._target = target
        self._outputs = outputs
        self._equal: dict[int, list[MarkChange]] = {}
        self._new_marks = NewMarks(target)
        self._new_tag = ""
        self.differing = dict(outputs)
        compared = {index: output for index, output in outputs.items() if not output.new}
        keys = [row.key for output in compared.values() for row in output.rows]
        self._stored = target.store.fetch_encoded(keys)
        self._renewed = target.renewals.encoded_marks(keys)
        for index, output in compared.items():
            if not self._is_repeated(index, output):
                self._compare(index, output)

    def _is_repeated(self, index: int, output: Output) -> bool:
        """Confirm an item if that needs no decoding, as for nearly all items of a refactoring."""
        if len(output.rows) != 1:
            return False
        key, data = output.rows[0]
        comparable = equality_key(key)
        if comparable not in self._stored or comparable in self._renewed:
            return False
        old_tag = tag_if_repeated(self._stored[comparable], data)
        if not old_tag:
            return False
        self._new_tag = self._new_tag or mark_of(data)["tag"]
        if not marks.are_results_of_one_builder(old_tag, self._new_tag):
            return False
        self._new_marks.confirm(output.key, old_tag, self._new_tag)
        del self.differing[index]
        return True

    def _compare(self, index: int, output: Output) -> None:
        equal = []
        differing = []
        for row in output.rows:
            if found := self._as_equal(row):
                equal.append(found)
            else:
                differing.append(row)
        if equal:
            self._equal[index] = equal
        if not differing:
            del self.differing[index]
        elif equal:
            self.differing[index] = replace(output, rows=differing)

    def _as_equal(self, row: Encoded) -> MarkChange | None:
        comparable = equality_key(row.key)
        stored = self._stored.get(comparable)
        if stored is None or result_digest(row.data) not in stored:
            return None
        new_mark = mark_of(row.data)
        if digest_of(stored) != new_mark["out"] or not has_id_of(stored, row.data):
            return None
        own_mark = mark_of(stored)
        if not marks.can_stand_for(own_mark, new_mark):
            return None
        old_mark = in_force(own_mark, self._renewed.get(comparable))
        return MarkChange(row.key, own_mark["tag"], old_mark, new_mark)

    def record(self, refused: Container[int]) -> None:
        """Store the new marks of the equal documents.

        `refused` has the indexes of the outputs that could not be written.
        """
        new_marks = self._new_marks
        for index, changes in self._equal.items():
            if index not in self.differing:
                new_marks.add_item(self._outputs[index].key, changes)
            elif index not in refused:
                new_marks.add_documents(changes)
        new_marks.save(first_renewals=not self._renewed)
        self._forget_void_renewals(refused)

    def _forget_void_renewals(self, refused: Container[int]) -> None:
        if not self._renewed:
            return
        written = [output for index, output in self.differing.items() if index not in refused]
        keys = [row.key for output in written for row in output.rows]
        self._target.renewals.forget([key for key in keys if equality_key(key) in self._renewed])
