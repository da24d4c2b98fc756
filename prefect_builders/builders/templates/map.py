"""One target document for each source document."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from prefect_builders.builders.templates.template import Template
from prefect_builders.calls.function import BATCH_SIZE, Function, is_async
from prefect_builders.engine.options import Options
from prefect_builders.engine.shapes.map import MapShape
from prefect_builders.engine.template.call_plan import prune
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.with_lookups import with_lookups
from prefect_builders.incremental.moving_query import Query
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document


class MapBuilder(Template):
    """Applies `unary_function` to each source document, and stores the result under its key.

    Parameters
    ----------
    source, target : Store
        The target's documents get the source's key and `last_updated`.
    batch_size : int
        The most items in one call of `batch_function`. By default 100.
    cache_on : list of str, optional
        The function sees only these fields, and is called once for each distinct input.
    query, projection, delete_orphans, timeout, store_process_time, retry_failed, **kwargs
        As for every `Template`.

    Attributes
    ----------
    batch_function : method, optional
        Define it in place of `unary_function`. It takes a list of items, and returns one result for
        each, in order. Each look-up is a keyword with a list of one answer for each item.
    """

    batch_function: Any = None
    batch_size: int | None = None
    cache_on: Sequence[str] | None = None

    def __init__(
        self,
        source: Store,
        target: Store,
        query: Query = None,
        projection: list[str] | None = None,
        delete_orphans: bool | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        *,
        batch_size: int | None = None,
        cache_on: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if not self.batch_function and type(self).unary_function is MapBuilder.unary_function:
            raise TypeError(f"{name} must define unary_function or batch_function.")
        if not self.batch_function and batch_size is not None:
            raise ConfigurationError(
                f"{name} has a batch_size, but its function takes one item. Define batch_function, "
                "or use from_batch_function."
            )
        given = {"batch_size": batch_size, "cache_on": cache_on}
        vars(self).update({setting: value for setting, value in given.items() if value is not None})
        self.source = source
        settings = (query, projection, delete_orphans, timeout, store_process_time, retry_failed)
        super().__init__([source], target, *settings, **kwargs)

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A builder that applies `function`. The keywords are those of the class."""
        return FunctionBuilder(function, source, target, **kwargs)

    @classmethod
    def from_batch_function(
        cls, function: Callable[..., Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A builder whose `batch_function` is `function`. The keywords are those of the class."""
        return BatchFunctionBuilder(function, source, target, **kwargs)

    def unary_function(self, item: Any) -> Any:
        """Return the fields of the item's target document. It may be async."""
        return self.build_function().result_for(item, self.build_answers(item))  # a batch of one

    def prune_cache(self) -> int:
        """Remove the results of other versions and of inputs that are gone. Says how many."""
        definition = self.build_described()
        with planned(definition, Options()) as plan:
            return prune(definition, plan)

    def build_function(self) -> Function:
        function = replace(super().build_function(), cache_on=self.cache_on)
        if not (batch := self.batch_function):
            return function
        size = BATCH_SIZE if self.batch_size is None else self.batch_size
        keys = (self.source.key, self.target.key)
        return replace(
            function, call=batch, is_async=is_async(batch), batch_size=size, key_fields=keys
        )

    def build_settings(self) -> Document:
        cached = {"cache_on": sorted(self.cache_on)} if self.cache_on else {}
        return super().build_settings() | cached

    def build_lineage(self) -> Lineage:
        source = SourceView(self.source, self.query, self.projection, self.compare_content)
        return with_lookups(OneToOne(source), self.build_lookups())

    def build_shape(self) -> MapShape:
        return MapShape(
            source=as_store(self.source),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )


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

    def build_function(self) -> Function:
        return replace(super().build_function(), is_async=is_async(self.function))


class BatchFunctionBuilder(FunctionBuilder):
    """What `MapBuilder.from_batch_function` returns."""

    def batch_function(self, items: list[Document], **answers: list[Any]) -> Any:
        return self.function(items, **answers)


class CopyBuilder(MapBuilder):
    """Copies the source's documents, or their `projection`, to the target.

    The answer of each look-up is added as a field of that name.
    """

    def unary_function(self, item: Document, **answers: Any) -> Document:
        return {**item, **answers}
