"""`EnrichBuilder`, the template that adds fields to an application's own documents.

Its source and its target are one collection. The target is an `EnrichedStore`, a view that writes
only the declared fields. `enrich_declarations.py` checks the declarations and makes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from prefect_builders.builders.templates import enrich_declarations as declarations
from prefect_builders.builders.templates.enrich_declarations import EnrichSettings
from prefect_builders.builders.templates.given_function import GivenFunction
from prefect_builders.builders.templates.map import MapBuilder
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.shapes.enrich import EnrichShape
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.lineages.enriched import EnrichedItems
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.with_lookups import with_lookups
from prefect_builders.incremental.lookups.lookup import Lookup, check_lookups
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.incremental.planner.foreign_fields import builders_target
from prefect_builders.incremental.target.enriched import EnrichedTarget
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.values import Document


class EnrichBuilder(MapBuilder):
    """Sets some fields of each document in a store, from others of its fields.

    The application may go on writing the store meanwhile. A result is written only if its input
    is still as it was read. Nothing else in a document is changed, and none is inserted or deleted.

    Parameters
    ----------
    source : Store
        The documents to enrich, in MongoDB or in a local store.
    reads : list of str
        The fields that `unary_function` is given, beside the key and `_id`. They may be dotted.
    writes : list of str
        The top-level fields that it returns. One that it leaves out is removed from the document.
    delete_orphans : bool
        Whether a document that leaves the query loses the values that the enricher gave it.
    query, batch_size, cache_on, lookups, timeout, **kwargs
        As for a `MapBuilder`.
    """

    def __init__(
        self,
        source: Store,
        reads: Sequence[str],
        writes: Sequence[str],
        **kwargs: Unpack[EnrichSettings],
    ) -> None:
        declarations.check_keywords(kwargs)
        self.reads = reads
        self.writes = writes
        lookups = kwargs.get("lookups") or self.lookups or {}
        check_lookups(lookups)
        target = declarations.target_for(source, reads, writes, kwargs.get("query"), lookups)
        self.build_inputs_read = target.reads
        kwargs["delete_orphans"] = kwargs.get("delete_orphans") is not False
        super().__init__(source, target, projection=target.reads, compare_content=True, **kwargs)

    @classmethod
    def from_function(  # type: ignore[override]
        cls,
        function: Callable[..., Any],
        source: Store,
        reads: Sequence[str],
        writes: Sequence[str],
        **kwargs: Unpack[EnrichSettings],
    ) -> EnrichBuilder:
        """Return an enricher that applies `function`. The other arguments are the class's."""
        return FunctionEnricher(function, source, reads, writes, **kwargs)

    @classmethod
    def from_batch_function(  # type: ignore[override]
        cls,
        function: Callable[..., Any],
        source: Store,
        reads: Sequence[str],
        writes: Sequence[str],
        **kwargs: Unpack[EnrichSettings],
    ) -> EnrichBuilder:
        """Return an enricher whose `batch_function` is `function`, as `from_function` does."""
        return BatchFunctionEnricher(function, source, reads, writes, **kwargs)

    def build_definition(self, common: Definition) -> TemplateDefinition:
        if "update_targets" in common.overrides:
            raise ConfigurationError(
                f"{self.name} has its own update_targets, which could undo the application's "
                "writes. Return the fields from the function."
            )
        attributes = {
            "archive": self.archive,
            "shares_target": self.shares_target,
            "staged": self.staged,
        }
        declarations.check_keywords(name for name, is_set in attributes.items() if is_set)
        declarations.check_cached_fields(self.cache_on, self.reads, self.source.key)
        if isinstance(self.target, EnrichedStore):  # A worker may have a stand-in for it.
            self._check_target_is_current(self.target)
        return super().build_definition(common)

    def _check_target_is_current(self, target: EnrichedStore) -> None:
        """Refuse an enricher whose fields, query or look-ups no longer fit the target it made."""
        lookups: Mapping[str, Lookup] = self.lookups or {}
        current = declarations.target_for(self.source, self.reads, self.writes, self.query, lookups)
        if current != target:
            raise ConfigurationError(
                f"{self.name} was given other fields, or a query or look-ups on other fields, "
                "after it was made. Pass them to its constructor, or to super().__init__."
            )

    def build_settings(self) -> Document:
        return super().build_settings() | {"writes": sorted(self.writes)}

    def build_lineage(self) -> Lineage:
        reads = self.build_inputs_read
        source = SourceView(self.source, self.query, reads, compare_content=True)
        return with_lookups(EnrichedItems(source, reads, self.writes), self.build_lookups())

    def build_target(self) -> EnrichedTarget:
        return EnrichedTarget(self.target)

    def build_shape(self) -> EnrichShape:  # type: ignore[override]
        return EnrichShape(
            target=as_store(self.target),
            writes=sorted(self.writes),
            store_process_time=False,
            expires=self.expires,
        )

    def build_listed(self) -> list[Identity]:
        """Return no builder, as none may share these fields. Refuse a listed one that would."""
        collection = as_store(self.source)
        for template in self._listed_writers(collection):
            raise builders_target(self.name, collection, template.given_name)
        for other in self.build_listing.others() if self.build_listing else ():
            if not isinstance(other, EnrichBuilder):
                continue
            both = set(self.writes) & set(other.writes)
            if both and as_store(other.source).identity == collection.identity:
                raise ConfigurationError(
                    f"{self.name} and {other.name} both write {min(both)!r} in {collection.name}, "
                    "and two enrichers cannot write one field. Give one of them another field."
                )
        return []


class FunctionEnricher(GivenFunction, EnrichBuilder):
    """The builder that `EnrichBuilder.from_function` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        source: Store,
        reads: Sequence[str],
        writes: Sequence[str],
        **kwargs: Unpack[EnrichSettings],
    ) -> None:
        self.build_take_function(function)
        super().__init__(source, reads, writes, **kwargs)


class BatchFunctionEnricher(FunctionEnricher):
    """The builder that `EnrichBuilder.from_batch_function` returns."""

    def batch_function(self, items: list[Document], **answers: list[Any]) -> Any:
        return self.function(items, **answers)
