"""The shapes of the templates whose item is one source document."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prefect_builders.copies import copy_result
from prefect_builders.engine.shapes.shape import Documents, Shape, as_fields
from prefect_builders.incremental.lineages.source import date_of
from prefect_builders.incremental.target.flat import output_key
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.tables import table_rows
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class MapShape(Shape):
    """One document, which has the key and the date of its source document."""

    source: Store

    def envelope(self, item: Document) -> Document:
        envelope = {self.target.key: get_path(item, self.source.key)}
        if date := date_of(self.source, item):
            envelope[self.target.last_updated_field] = date
        return envelope

    def documents(self, result: Any, envelope: Document, seconds: float) -> Documents:
        fields = as_fields(result)
        source = self.source
        target = self.target
        if source.key != target.key or source.last_updated_field != target.last_updated_field:
            # The envelope has these two under the target's names, so they are not repeated.
            fields.pop(source.key, None)
            if not target.takes_bare_results:
                fields.pop(source.last_updated_field, None)
        return self._document(fields, envelope, seconds)


@dataclass(frozen=True, kw_only=True)
class FlatMapShape(MapShape):
    """A document for each output of the function. An output with no key of its own is given one."""

    def plain_result(self, result: Any) -> list[Document]:
        # A dict stays as it is, because its `_id` may be its key.
        return [each if isinstance(each, dict) else as_fields(each) for each in _outputs(result)]

    def documents(self, result: Any, envelope: Document, seconds: float) -> list[Document]:
        key_field = self.target.key
        source_key = envelope[key_field]
        outputs = self.plain_result(result)
        keys = [get_path(output, key_field) for output in outputs]
        for number in self._copying_the_key(outputs, keys, source_key):
            keys[number] = None
        documents = []
        for number, (output, key) in enumerate(zip(outputs, keys, strict=True)):
            if key is None:
                key = output_key(source_key, number)
            own_envelope = envelope | {key_field: key}
            documents.append(self._document(as_fields(output), own_envelope, seconds))
        return documents

    def _copying_the_key(
        self, outputs: list[Document], keys: list[Any], source_key: Any
    ) -> list[int]:
        """Return the numbers of the outputs that have their source's key only as a copied field.

        That shows in one of two ways: several outputs have it, or it comes with the source's date.
        """
        if self.target.key != self.source.key:
            return []
        numbers = [number for number, key in enumerate(keys) if key == source_key]
        if len(numbers) > 1:
            return numbers
        date_field = self.source.last_updated_field
        return [number for number in numbers if get_path(outputs[number], date_field) is not None]


def _outputs(result: Any) -> Iterable[Any]:
    """Return a flat map's outputs, from a generator, a table, a list or None."""
    if isinstance(result, Mapping):
        raise TypeError("the function must yield dicts or return a list, and it returned a dict")
    if isinstance(result, Iterator):
        return map(copy_result, result)
    if (rows := table_rows(result)) is not None:
        return rows
    return result or ()
