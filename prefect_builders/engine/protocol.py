"""What the engine knows of a builder. It imports no builder class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Protocol

from prefect_builders.calls.function import Function
from prefect_builders.engine.options import Options
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.protocol import Plannable
from prefect_builders.stores import is_store
from prefect_builders.stores.documents.values import Document

CHUNK_SIZE = 1000
METHODS = ("get_items", "process_item", "update_targets")


class TemplateBuilder(Plannable, Protocol):
    """A builder whose items the engine plans, reads and marks. `Template` says what each is for."""

    sources: list[Any]
    target: Any
    chunk_size: int
    timeout: float | None
    total: int | None
    build_items: Iterator[Any] | None

    @property
    def idempotent(self) -> bool: ...

    def connect(self) -> None: ...

    def ensure_indexes(self) -> None: ...

    def process_item(self, item: Any) -> Any: ...

    def update_targets(self, items: list[Any]) -> None: ...

    def build_function(self) -> Function: ...

    def build_plain_function(self) -> Callable[..., Any] | None: ...

    def build_fields(self, result: Any) -> Any: ...

    def build_documents(self, result: Any, envelope: Document, started: float) -> Any: ...

    def build_expiry(self, item: Any, result: Any) -> datetime | None: ...

    def build_envelope(self, item: Any) -> Document: ...

    def build_failure(self, envelope: Document, error: str, traceback: str = "") -> Document: ...

    def build_raised(
        self, envelope: Document, error: BaseException, started: float
    ) -> Document: ...


def is_builder(value: Any) -> bool:
    """Whether it is an instance of our Builder, or of anything with its three methods."""
    return not isinstance(value, type) and all(hasattr(type(value), name) for name in METHODS)


def is_template(builder: Any) -> bool:
    return hasattr(type(builder), "build_lineage")


def is_staged(builder: Any) -> bool:
    """Whether it is several templates in a row, which its `run_stages(options, run)` runs."""
    return hasattr(type(builder), "run_stages")


def stages_of(builder: Any, options: Options) -> list[tuple[Any, Options]]:
    """The templates that it is made of, each with its options. Most builders are one stage."""
    return builder.build_stages(options) if is_staged(builder) else [(builder, options)]


def name_of(builder: Any) -> str:
    """The builder's `name` attribute if it is text, and otherwise its class's name."""
    name = getattr(builder, "name", None)
    return name if name and isinstance(name, str) else type(builder).__name__


def stores_of(builder: Any) -> list[Any]:
    return [*builder.sources, *builder.targets]


def items_of(builder: Any) -> Iterable[Any]:
    """Call `get_items`, and refuse what is not a collection of items."""
    items = builder.get_items()
    if items is None or isinstance(items, str | bytes) or is_store(items):
        what = "None" if items is None else f"a {type(items).__name__}"
        raise ConfigurationError(
            f"{name_of(builder)}.get_items returned {what}. Return a list or a cursor, or yield."
        )
    return items  # type: ignore[no-any-return]
