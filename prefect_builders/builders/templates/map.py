"""One target document for each source document."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect_builders.builders.templates.template import Template, as_fields
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.lineage import Lineage
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.with_lookups import with_lookups
from prefect_builders.incremental.source import SourceView, date_of
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, get_path


class MapBuilder(Template):
    """Applies `unary_function` to each source document, and stores the result under its key.

    Parameters
    ----------
    source, target : Store
        The target's documents get the source's key and `last_updated`.
    query, projection, delete_orphans, timeout, store_process_time, retry_failed, **kwargs
        As for every `Template`.
    """

    def __init__(
        self,
        source: Store,
        target: Store,
        query: Document | None = None,
        projection: list[str] | None = None,
        delete_orphans: bool = False,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        **kwargs: Any,
    ) -> None:
        self.source = source
        settings = (query, projection, delete_orphans, timeout, store_process_time, retry_failed)
        super().__init__([source], target, *settings, **kwargs)

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A builder that applies `function`. The keywords are those of the class."""
        return FunctionBuilder(function, source, target, **kwargs)

    def build_lineage(self) -> Lineage:
        source = SourceView(self.source, self.query, self.projection, self.compare_content)
        return with_lookups(OneToOne(source), self.build_lookups())

    def build_envelope(self, item: Document) -> Document:
        envelope = {self.target.key: get_path(item, self.source.key)}
        if date := date_of(self.source, item):
            envelope[self.target.last_updated_field] = date
        return envelope

    def build_documents(self, result: Any, envelope: Document, started: float) -> Any:
        source, target = self.source, self.target
        if source.key != target.key or source.last_updated_field != target.last_updated_field:
            result = as_fields(result)  # the two are renamed, not repeated
            result.pop(source.key, None)
            result.pop(source.last_updated_field, None)
        return super().build_documents(result, envelope, started)


class FunctionBuilder(MapBuilder):
    """What `MapBuilder.from_function` returns. It is named after its function."""

    def __init__(
        self,
        function: Callable[..., Any],
        source: Store,
        target: Store,
        **kwargs: Any,
    ) -> None:
        if not callable(function):
            raise ConfigurationError("from_function takes the function, the source, the target.")
        source_code.remember_behind(function)
        self.function = function
        self.name = self.build_default_name()
        super().__init__(source, target, **kwargs)

    def build_default_name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")

    def unary_function(self, item: Document, **answers: Any) -> Any:
        return self.function(item, **answers)


class CopyBuilder(MapBuilder):
    """Copies the source's documents, or their `projection`, to the target.

    The answer of each look-up is added as a field of that name.
    """

    def unary_function(self, item: Document, **answers: Any) -> Document:
        return {**item, **answers}
