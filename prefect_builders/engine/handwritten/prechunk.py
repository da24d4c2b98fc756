"""A hand-written builder's `prechunk`: whether to use it, and what its chunks mean.

A chunk is a dict of attributes to set on a copy of the builder, such as `{"query": {"shop": 3}}`.
The run gets the chunks from `split`, and a worker calls `apply_chunk`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import name_of
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental.fingerprint.parameters import attribute_for
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.values import Document, both


class Unsplittable(Exception):
    """The builder's chunks would not add up to a serial run. The message says why."""


class Splittable(Protocol):
    """A builder that has a `prechunk` method. What that returns is yet to be checked."""

    def prechunk(self, number_splits: int, /) -> Any: ...


def split(builder: Splittable, count: int) -> list[Document]:
    """Call `prechunk`, and check each chunk."""
    name = name_of(builder)
    try:
        chunks = builder.prechunk(count)
        if chunks is None or isinstance(chunks, Mapping):
            raise ConfigurationError(f"{name}.prechunk must yield dicts, or return a list of them.")
        # Copied as they come, since a generator may yield one dict again and again.
        chunks = [dict(chunk) if isinstance(chunk, Mapping) else chunk for chunk in chunks]
    except NotImplementedError:
        raise Unsplittable("its prechunk is not implemented") from None
    for chunk in chunks:
        if not isinstance(chunk, dict):
            raise ConfigurationError(f"{name}.prechunk gave a {type(chunk).__name__}, not a dict.")
        try:
            to_bson(chunk)
        except InvalidDocument as error:
            raise Unsplittable(f"a chunk cannot be saved for a retry: {error}") from None
    for key in {key for chunk in chunks for key in chunk}:
        _check_key(builder, key)
    return chunks


def _check_key(builder: object, key: str) -> None:
    """Raise unless a chunk's key names an attribute that the builder has, and may read."""
    attribute = attribute_for(builder, key)
    used = attribute_use.mentioned(builder, "connect", *attribute_use.WORKING)
    if not attribute and adapt(builder).is_ours:
        name = name_of(builder)
        raise ConfigurationError(
            f"{name}.prechunk gave the key {key!r}, but {name} has no such attribute. "
            f"Set self.{key} in __init__, and use it in get_items."
        )
    inherits_its_items = not attribute_use.overrides(builder, "get_items")
    if not attribute or not ({key, attribute} & used or inherits_its_items):
        raise Unsplittable(f"prechunk sets {key!r}, which get_items does not read")


def apply_chunk(builder: UserBuilder, changes: Mapping[str, Any]) -> None:
    """Set a chunk's attributes. Its `query` narrows the builder's own, and never widens it."""
    for key, value in changes.items():
        attribute = attribute_for(builder, key) or key
        if key == "query" and isinstance(value, dict | None):
            value = both(getattr(builder, attribute), value)
        setattr(builder, attribute, value)


@contextmanager
def adjusted(builder: UserBuilder, options: Options, retrying: bool = False) -> Iterator[None]:
    """Apply the run's `query` and `retry_failed` to the builder, and undo that after the block."""
    with ExitStack() as undo:
        if options.query:
            if not (attribute := attribute_for(builder, "query")):
                raise ConfigurationError(f"{name_of(builder)} has no query attribute to narrow.")
            undo.callback(setattr, builder, attribute, getattr(builder, attribute))
            apply_chunk(builder, {"query": options.query})
        # A template would take the failure records that it wrote for finished work.
        if adapt(builder).records_failures and (options.retry_failed or retrying):
            _set_until_exit(undo, builder, "retry_failed", True)
        yield


def _set_until_exit(undo: ExitStack, builder: object, attribute: str, value: object) -> None:
    undo.callback(setattr, builder, attribute, getattr(builder, attribute))
    setattr(builder, attribute, value)
