"""One target document for each source document."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from prefect_builders.builders.base import grouper
from prefect_builders.builders.templates.template import Template, as_fields
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.lineage import Expected, Item, Lineage
from prefect_builders.incremental.source import SHARED_KEY, Source, date_of
from prefect_builders.incremental.streams import same_key
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, get_path, order_key


class OneToOne(Lineage):
    """An item is one source document. Its hint says whether its key is shared."""

    def __init__(self, source: Source, target: Any) -> None:
        super().__init__([source], target)
        self.source = source

    def expected(self) -> Iterator[Expected]:
        shared = None
        for key, revision, _ in self.source.rows():
            if revision is not SHARED_KEY:
                yield key, revision, False
            elif not same_key(key, shared):
                shared = key
                yield key, revision, True

    def selected(self, query: Document) -> Iterator[Any]:
        return map(self.source.key_of, self.source.matching(query))

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[Item]:
        problem = self.source.problem
        for key, revision, document, _ in self.source.read(
            [k for k, shared in wanted if not shared]
        ):
            yield key, revision, document, problem(key, revision, document)
        # A scan can meet one document twice while it is being edited, so count them afresh.
        for key in (key for key, shared in wanted if shared):
            for (_, revision, document, _), *twins in grouper(self.source.read([key]), 2):
                revision = SHARED_KEY if twins else revision
                yield key, revision, document, problem(key, revision, document)
                break

    def leftovers(self, keys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        present = self.source.present(keys)
        return [key for key in keys if order_key(key) not in present], []

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        store = self.source.store
        if not self.source.compare_content:
            for document, _ in store.fetch(keys, None, [store.key, store.last_updated_field]):
                yield self.source.key_of(document), date_of(store, document)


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
        retry_failed: bool = False,
        **kwargs: Any,
    ) -> None:
        self.source = source
        settings = (query, projection, delete_orphans, timeout, store_process_time, retry_failed)
        super().__init__([source], target, *settings, **kwargs)

    @classmethod
    def from_function(
        cls, function: Callable[[Document], Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A builder that applies `function`. The keywords are those of the class."""
        return FunctionBuilder(function, source, target, **kwargs)

    def build_lineage(self) -> Lineage:
        source = Source(self.source, self.query, self.projection, self.compare_content)
        return OneToOne(source, self.target)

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
        function: Callable[[Document], Any],
        source: Store,
        target: Store,
        **kwargs: Any,
    ) -> None:
        if not callable(function):
            raise ConfigurationError("from_function takes the function, the source, the target.")
        source_code.remember_behind(function)
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        super().__init__(source, target, **kwargs)

    def unary_function(self, item: Document) -> Any:
        return self.function(item)


class CopyBuilder(MapBuilder):
    """Copies the source's documents, or their `projection`, to the target."""

    def unary_function(self, item: Document) -> Document:
        return item
