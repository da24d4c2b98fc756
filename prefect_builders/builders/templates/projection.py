"""One target document for each key, joined from several sources."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from prefect_builders.builders.settings import ProjectionSettings
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.shapes.projection import ProjectionShape
from prefect_builders.engine.shapes.shape import enclose
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lineages.join import Join
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.seams import BaseSink, Source


class ProjectionBuilder(Template):
    """Joins several sources by key. Where two give the same field, the later source wins.

    Parameters
    ----------
    source_stores : list of Store
        A key that any of them has gets a target document.
    target_store : Store
        Its documents get the newest `last_updated` of their sources.
    fields_to_project : list, optional
        For each source, a list of fields or a dict from target field to source field.
        An empty one takes every field.
    query_by_key : list, optional
        Build only these keys.
    **kwargs
        As for every `Template`, but for `query` and `projection`.
    """

    def __init__(
        self,
        source_stores: Sequence[Source],
        target_store: BaseSink,
        fields_to_project: Sequence[Sequence[str] | Mapping[str, str]] | None = None,
        query_by_key: Sequence[Any] | None = None,
        **kwargs: Unpack[ProjectionSettings],
    ) -> None:
        if not isinstance(source_stores, Sequence) or not source_stores:
            raise ConfigurationError("source_stores must be a list of stores.")
        fields = [{}] * len(source_stores) if fields_to_project is None else fields_to_project
        if len(fields) != len(source_stores) or any(isinstance(each, str) for each in fields):
            raise ConfigurationError(
                f"fields_to_project needs a list or a dict for each of the {len(source_stores)} "
                f"sources, and is {fields_to_project!r}."
            )
        if "items" in inspect.signature(self.process_item).parameters:
            raise ConfigurationError(
                f"{type(self).__name__} has maggma's process_item(items), which takes the "
                "documents of many keys. Override unary_function(item) instead, in which "
                "super().unary_function(item) gives the joined fields of one key."
            )
        self.mappings = [_as_mapping(each) for each in fields]
        self.query_by_key = query_by_key
        super().__init__(source_stores, target_store, None, None, **kwargs)
        if self.build_lookups():
            raise ConfigurationError(
                "a ProjectionBuilder takes no lookups. Give them to a MapBuilder after it."
            )

    def build_lineage(self) -> Lineage:
        def view(store: Store, mapping: dict[str, str]) -> SourceView:
            query = {store.key: {"$in": list(self.query_by_key)}} if self.query_by_key else None
            # A builder's `state` must not hide a field of that name from another source.
            fields = list(mapping.values())
            return SourceView(
                store,
                query,
                fields,
                self.compare_content,
                without_state=not mapping,
                ignores_date=self.ignore_last_updated,
            )

        return Join(list(map(view, self.sources, self.mappings)))

    def build_shape(self) -> ProjectionShape:
        return ProjectionShape(
            sources=tuple(map(as_store, self.sources)),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )

    def unary_function(self, item: Any, /, *args: Any, **answers: Any) -> Any:
        """Join the documents of one key. The item has each source's document, or None."""
        joined: Document = {}
        for store, mapping, document in zip(self.sources, self.mappings, item, strict=True):
            if document and mapping:
                fields = {name: get_path(document, path) for name, path in mapping.items()}
                joined = enclose(joined, fields)
            elif document:
                document.pop(store.last_updated_field, None)
                joined |= document
        return joined


def _as_mapping(fields: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Return a dict from target field to source field. A listed field keeps its name."""
    if isinstance(fields, Mapping):
        return dict(fields)
    return {name: name for name in fields}
