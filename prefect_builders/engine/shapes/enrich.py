"""The shape of an enricher's results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from prefect_builders.engine.shapes.shape import Documents, Shape, as_fields, enclose
from prefect_builders.stores.documents.field_edits import fields_of
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class EnrichShape(Shape):
    """One document, with the item's key and the fields of `writes` that the function returned."""

    writes: Sequence[str]

    def envelope(self, item: Document) -> Document:
        return {self.target.key: get_path(item, self.target.key)}

    def plain_result(self, result: Any) -> Document:
        """Return the fields to set. Raise `ValueError` for a field that is not in `writes`."""
        fields = as_fields(result)
        for name in fields:
            if name not in self.writes and name != self.target.key:
                raise ValueError(
                    f"the function returned {name!r}, which is not in writes={list(self.writes)}. "
                    "Return only the fields to set."
                )
        return fields_of(fields, self.writes)

    def documents(self, result: Any, envelope: Document, seconds: float) -> Documents:
        document = enclose(self.plain_result(result), envelope)
        document["_bt"] = datetime.now(UTC)
        return document
