"""Any number of target documents for each source document."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from prefect_builders.builders.settings import MapSettings
from prefect_builders.builders.templates.map import (
    BatchFunctionBuilder,
    FunctionBuilder,
    MapBuilder,
)
from prefect_builders.engine.shapes.map import FlatMapShape
from prefect_builders.incremental.target.flat import FlatTarget
from prefect_builders.stores import as_store
from prefect_builders.stores.seams import BaseSink, Source


class FlatMapBuilder(MapBuilder):
    """Stores each of the documents that `unary_function` yields for a source document.

    Outputs that a document no longer yields are removed. An output may give itself a key, which
    no other output may have. Otherwise its key is text such as `{"source":7,"n":0}`.
    The parameters are those of `MapBuilder`.
    """

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        **kwargs: Unpack[MapSettings],
    ) -> MapBuilder:
        """Return a flat map that applies `function`. The keywords are the class's."""
        return FlatFunctionBuilder(function, source, target, **kwargs)

    @classmethod
    def from_batch_function(
        cls,
        function: Callable[..., Any],
        source: Source,
        target: BaseSink,
        **kwargs: Unpack[MapSettings],
    ) -> MapBuilder:
        """Return a flat map whose `batch_function` is `function`. The keywords are the class's."""
        return FlatBatchFunctionBuilder(function, source, target, **kwargs)

    def build_target(self) -> FlatTarget:
        return FlatTarget(self.target)

    def build_shape(self) -> FlatMapShape:
        return FlatMapShape(
            source=as_store(self.source),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )


class FlatFunctionBuilder(FunctionBuilder, FlatMapBuilder):
    """The builder that `FlatMapBuilder.from_function` returns."""


class FlatBatchFunctionBuilder(BatchFunctionBuilder, FlatMapBuilder):
    """The builder that `FlatMapBuilder.from_batch_function` returns."""
