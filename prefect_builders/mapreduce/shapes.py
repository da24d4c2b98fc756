"""How the two phases of a map-reduce turn their functions' results into documents."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prefect_builders.engine.shapes.map import FlatMapShape
from prefect_builders.engine.shapes.shape import Documents, Shape
from prefect_builders.mapreduce.pairs import Codecs, pair_id
from prefect_builders.mapreduce.reader import Emitted
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class PairsShape(FlatMapShape):
    """A document for each key that a source document emits.

    Only the reduce phase reads the pairs, so they go without a state and timings.
    """

    codecs: Codecs

    def documents(self, result: Any, envelope: Document, seconds: float) -> list[Document]:
        source_key = envelope["_id"]
        # The source's key is part of the content, since it decides the order of a key's values.
        common = envelope | {"source": source_key}
        documents = []
        for key, fields in result:
            pair = self.codecs.to_store(fields, key)
            documents.append({**common, **pair, "_id": pair_id([source_key, pair["key"]])})
        return documents


@dataclass(frozen=True, kw_only=True)
class ReducedShape(Shape):
    """One document for an emitted key, with the newest date of the documents that emitted it."""

    def envelope(self, item: Emitted) -> Document:
        envelope = {self.target.key: item.stored_key}
        if item.newest:
            envelope[self.target.last_updated_field] = item.newest
        return envelope

    def expiry(self, item: Emitted, documents: Documents) -> datetime | None:
        """The user's `expires` function is given the emitted key as its item."""
        return super().expiry(item.key, documents)
