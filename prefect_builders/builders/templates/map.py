"""One target document for each source document."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from prefect_builders.builders.settings import MapSettings, TemplateSettings
from prefect_builders.builders.templates.given_function import GivenFunction
from prefect_builders.builders.templates.template import Template
from prefect_builders.calls.function import BATCH_SIZE, Function, is_async
from prefect_builders.engine.options import Options
from prefect_builders.engine.shapes.map import MapShape
from prefect_builders.engine.template.cache_upkeep import prune
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.with_lookups import with_lookups
from prefect_builders.incremental.moving_query import Query
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.seams import BaseSink, Source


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
        source: Source,
        target: BaseSink,
        query: Query = None,
        projection: list[str] | None = None,
        delete_orphans: bool | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        *,
        batch_size: int | None = None,
        cache_on: Sequence[str] | None = None,
        **kwargs: Unpack[TemplateSettings],
    ) -> None:
        name = type(self).__name__
        if not self.batch_function and type(self).unary_function is MapBuilder.unary_function:
            raise TypeError(f"{name} must define unary_function or batch_function.")
        if not self.batch_function and batch_size is not None:
            raise ConfigurationError(
                f"{name} has a batch_size, but its function takes one item. Define batch_function, "
                "or use from_batch_function."
            )
        self.build_override(batch_size=batch_size, cache_on=cache_on)
        self.source = cast(Store, source)
        super().__init__(
            [source],
            target,
            query=query,
            projection=projection,
            delete_orphans=delete_orphans,
            timeout=timeout,
            store_process_time=store_process_time,
            retry_failed=retry_failed,
            **kwargs,
        )

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        **kwargs: Unpack[MapSettings],
    ) -> MapBuilder:
        """Return a builder that applies `function`. The keywords are the class's."""
        return FunctionBuilder(function, source, target, **kwargs)

    @classmethod
    def from_batch_function(
        cls,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        **kwargs: Unpack[MapSettings],
    ) -> MapBuilder:
        """Return a builder whose `batch_function` is `function`. The keywords are the class's."""
        return BatchFunctionBuilder(function, source, target, **kwargs)

    def unary_function(self, item: Any, /, *args: Any, **answers: Any) -> Any:
        """Return the fields of the item's target document. This method may be async.

        Unless it is overridden, it calls `batch_function` with a batch of one.
        """
        return self.build_function().result_for(item, self.build_answers(item))

    def prune_cache(self) -> int:
        """Remove the results of other versions and of inputs that are gone. Says how many."""
        definition = self.build_described()
        with planned(definition, Options()) as plan:
            return prune(definition, plan)

    def build_function(self) -> Function:
        function = replace(super().build_function(), cache_on=self.cache_on)
        batch = self.batch_function
        if not batch:
            return function
        size = BATCH_SIZE if self.batch_size is None else self.batch_size
        keys = (self.source.key, self.target.key)
        return replace(
            function, call=batch, is_async=is_async(batch), batch_size=size, key_fields=keys
        )

    def build_settings(self) -> Document:
        settings = super().build_settings()
        if self.cache_on:
            settings["cache_on"] = sorted(self.cache_on)
        return settings

    def build_lineage(self) -> Lineage:
        source = SourceView(
            self.source,
            self.query,
            self.projection,
            self.compare_content,
            ignores_date=self.ignore_last_updated,
        )
        return with_lookups(OneToOne(source), self.build_lookups())

    def build_shape(self) -> MapShape:
        return MapShape(
            source=as_store(self.source),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )


class FunctionBuilder(GivenFunction, MapBuilder):
    """The builder that `MapBuilder.from_function` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        **kwargs: Unpack[MapSettings],
    ) -> None:
        self.build_take_function(function)
        super().__init__(source, target, **kwargs)


class BatchFunctionBuilder(FunctionBuilder):
    """The builder that `MapBuilder.from_batch_function` returns."""

    def batch_function(self, items: list[Document], **answers: list[Any]) -> Any:
        return self.function(items, **answers)


class CopyBuilder(MapBuilder):
    """Copies the source's documents, or their `projection`, to the target.

    The answer of each look-up is added as a field of that name.
    """

    def unary_function(self, item: Any, /, *args: Any, **answers: Any) -> Any:
        return {**item, **answers}
