"""A change to some fields of one stored document, on condition that others have not changed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.values import Document


class FieldEdit(NamedTuple):
    """Sets and removes top-level fields, and leaves the rest of the document as it is.

    Attributes
    ----------
    seen : dict
        The document as it was read. It has the key, and the `_id` if the store gives one.
    compared : list of str
        The top-level fields that must still be as in `seen`. One that it lacks must be absent.
    values : dict
        The fields to set.
    removed : list of str
        The fields to remove.
    """

    seen: Document
    compared: Sequence[str]
    values: Document
    removed: Sequence[str]

    def applies_to(self, document: Document) -> bool:
        """Return whether the document has the compared fields just as they were seen."""
        present = fields_of(document, self.compared)
        return to_bson(present) == to_bson(fields_of(self.seen, self.compared))

    def applied_to(self, document: Document) -> Document:
        """Return a copy of the document with the edit made."""
        kept = {name: value for name, value in document.items() if name not in self.removed}
        return kept | self.values


class EditOutcome(NamedTuple):
    """How many edits were made, and why the store refused some, by their positions.

    Any other edit found its document changed or gone, or was made before a connection was lost.
    """

    made: int
    refused: dict[int, str]


class FieldEditor(ABC):
    """The ability of a store to edit single fields, which its public methods cannot give."""

    @abstractmethod
    def edit_fields(self, edits: Sequence[FieldEdit]) -> EditOutcome:
        """Make each edit whose document is still as it was seen, in one atomic step for each.

        Nothing is ever inserted. There must be at least one edit, and each must change something.
        """


def fields_of(document: Document, names: Sequence[str]) -> Document:
    """Return those of the named top-level fields that the document has, in the order given."""
    return {name: document[name] for name in names if name in document}
