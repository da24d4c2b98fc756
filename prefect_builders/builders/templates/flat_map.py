"""Any number of target documents for each source document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prefect_builders.builders.templates.map import (
    BatchFunctionBuilder,
    FunctionBuilder,
    MapBuilder,
)
from prefect_builders.builders.templates.template import Template, as_fields
from prefect_builders.copies import as_it_is_now
from prefect_builders.incremental.target.flat import FlatTarget, output_key
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document


class FlatMapBuilder(MapBuilder):
    """Stores each of the documents that `unary_function` yields for a source document.

    Outputs that a document no longer yields are removed. An output may give itself a key, which
    no other output may have. Otherwise its key is text such as `{"source":7,"n":0}`.
    The parameters are those of `MapBuilder`.
    """

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A flat map that applies `function`. The keywords are those of the class."""
        return FlatFunctionBuilder(function, source, target, **kwargs)

    @classmethod
    def from_batch_function(
        cls, function: Callable[..., Any], source: Store, target: Store, **kwargs: Any
    ) -> MapBuilder:
        """A flat map whose `batch_function` is `function`. The keywords are those of the class."""
        return FlatBatchFunctionBuilder(function, source, target, **kwargs)

    def build_target(self) -> FlatTarget:
        return FlatTarget(self.target)

    def build_fields(self, result: Any) -> list[Document]:
        return [each if isinstance(each, dict) else as_fields(each) for each in _outputs(result)]

    def build_documents(self, result: Any, envelope: Document, started: float) -> list[Document]:
        field, outputs, keys = self.target.key, [], []
        for output in _outputs(result):
            outputs.append(as_fields(output))
            keys.append(get_path(output if isinstance(output, dict) else outputs[-1], field))
        for number in self._copying_the_key(outputs, keys, envelope[field]):
            keys[number] = None
        documents = []
        for number, (fields, key) in enumerate(zip(outputs, keys, strict=True)):
            own = {field: output_key(envelope[field], number) if key is None else key}
            documents.append(Template.build_documents(self, fields, envelope | own, started))
        return documents

    def _copying_the_key(self, outputs: list[Document], keys: list[Any], key: Any) -> list[int]:
        """The outputs that have their source's key only because they copy its fields.

        That shows in one of two ways: several have it, or it comes with the source's date.
        """
        if self.target.key != self.source.key:
            return []
        having = [number for number, own in enumerate(keys) if own == key]
        dated = (get_path(outputs[n], self.source.last_updated_field) is not None for n in having)
        return having if len(having) > 1 or any(dated) else []


def _outputs(result: Any) -> Iterable[Any]:
    if isinstance(result, Mapping):
        raise TypeError("the function must yield dicts or return a list, and it returned a dict")
    if isinstance(result, Iterator):
        return map(as_it_is_now, result)
    return result or ()


class FlatFunctionBuilder(FunctionBuilder, FlatMapBuilder):
    """What `FlatMapBuilder.from_function` returns."""


class FlatBatchFunctionBuilder(BatchFunctionBuilder, FlatMapBuilder):
    """What `FlatMapBuilder.from_batch_function` returns."""
