"""Giving documents new marks without writing them: by a confirmation, or else by renewals."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.renewals import Renewal
from prefect_builders.stores.documents.values import Document


class MarkChange(NamedTuple):
    """A document that stays as it is, with its marks. `marks.can_stand_for` must hold for them."""

    key: Any
    own_tag: str
    """The tag in the stored document."""
    old_mark: Document
    """The mark that is in force, which may be a renewed one."""
    new_mark: Document


class NewMarks:
    """Collects a batch of new marks, which all have one tag, and stores them beside the target."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._tag = ""
        self._confirmed = defaultdict[str, list[Any]](list)
        self._renewals: list[Renewal] = []

    def add_item(self, key: Any, changes: list[MarkChange]) -> None:
        """Add an item, with a change for every one of its documents."""
        old_tag = changes[0].old_mark["tag"]
        for _, _, old_mark, new_mark in changes:
            if old_mark["tag"] != old_tag or not marks.same_input(old_mark, new_mark):
                self.add_documents(changes)
                return
        self.confirm(key, old_tag, changes[0].new_mark["tag"])

    def confirm(self, key: Any, old_tag: str, new_tag: str) -> None:
        """Add an item whose marks need only another tag."""
        self._tag = new_tag
        self._confirmed[old_tag].append(key)

    def add_documents(self, changes: list[MarkChange]) -> None:
        """Add some of an item's documents."""
        for key, own_tag, _, new_mark in changes:
            self._renewals.append(Renewal(key, own_tag, new_mark))

    def save(self, first_renewals: bool = False) -> None:
        """Store the marks. `first_renewals` says that the documents have had no renewal so far."""
        self._target.confirmations.add(self._tag, self._confirmed)
        self._target.renewals.put(self._renewals, new=first_renewals)
