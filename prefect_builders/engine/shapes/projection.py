"""The shape of a template that joins several sources by key."""

from __future__ import annotations

from dataclasses import dataclass

from prefect_builders.engine.shapes.shape import Shape
from prefect_builders.incremental.lineages.source import date_of
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class ProjectionShape(Shape):
    """One document, with the key and the newest date of the documents that were joined."""

    sources: tuple[Store, ...]

    def envelope(self, item: list[Document | None]) -> Document:
        """Return the key and the newest date of a joined item.

        The item has each source's document, or None where a source lacks the key.
        """
        keys = []
        dates = []
        for source, document in zip(self.sources, item, strict=True):
            if document:
                keys.append(get_path(document, source.key))
                dates.append(date_of(source, document))
        envelope = {self.target.key: keys[0]}
        if newest := max(filter(None, dates), default=None):
            envelope[self.target.last_updated_field] = newest
        return envelope
