"""The fields that an enricher reads and writes, and the revision that it takes of them."""

from __future__ import annotations

from collections.abc import Sequence

from xxhash import xxh3_64_hexdigest

from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.field_edits import fields_of
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.local.projection import projector

SEEN = "seen"
"""The field of a stamp that tells the writer which document was read. It is never stored."""
_OF_NOTHING = xxh3_64_hexdigest(to_bson({}))


class EnrichedFields:
    """Picks an enricher's inputs and outputs from the documents of one collection.

    Attributes
    ----------
    names : list of str
        The top-level fields to fetch: those that the inputs lie in, and the outputs.
    """

    def __init__(self, collection: Store, reads: Sequence[str], writes: Sequence[str]) -> None:
        paths = projectable(["_id", collection.key, *reads])
        self._inputs = sorted(top_level(paths))
        self._project = None
        if any("." in path for path in paths):
            self._project = projector(dict.fromkeys(paths, 1))
        self._codec = collection.codec
        self.writes = sorted(writes)
        self.names = [*self._inputs, *self.writes]

    def inputs_of(self, document: Document) -> Document:
        """Return the part of the document that the function is given."""
        inputs = fields_of(document, self._inputs)
        return self._project(inputs) if self._project else inputs

    def outputs_of(self, document: Document) -> Document:
        return fields_of(document, self.writes)

    def revision_of(self, document: Document) -> str:
        """Return text that changes with the document's inputs and outputs, and only with them."""
        of_inputs = self._digest(self.inputs_of(document))
        return f"#{of_inputs}~{self._digest(self.outputs_of(document))}"

    def revision_with(self, revision: str, outputs: Document) -> str:
        """Return the revision that a document will have once `outputs_of` gives these."""
        of_inputs, _, _ = revision.partition("~")
        return f"{of_inputs}~{self._digest(outputs)}"

    def digests_of_outputs(self, document: Document) -> list[str]:
        """Return a digest for each output that the document has, of its name and its value."""
        return [self._digest({name: document[name]}) for name in self.writes if name in document]

    def _digest(self, fields: Document) -> str:
        return xxh3_64_hexdigest(to_bson(fields, repr, self._codec)) if fields else _OF_NOTHING


def top_level(paths: Sequence[str]) -> set[str]:
    """Return the fields in which these dotted paths begin."""
    return {path.partition(".")[0] for path in paths}
