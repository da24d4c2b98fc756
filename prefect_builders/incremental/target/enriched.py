"""An enricher's target."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from prefect_builders.incremental.target.keyed import Target
from prefect_builders.skip import SKIP
from prefect_builders.stores.documents.paths import set_path
from prefect_builders.stores.documents.values import Document


class EnrichedTarget(Target):
    """A target whose documents are the application's, so that `SKIP` can only mean no fields."""

    def documents_for(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        if processed is SKIP:
            processed = {}
            set_path(processed, self.store.key, key)
            processed["_bt"] = datetime.now(UTC)
        return super().documents_for(key, processed, mark)
