"""maggma's stores, or any that look like them, behind our `Store` interface."""

from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.adapters.sink_store import SinkStore
from prefect_builders.stores.adapters.source_store import SourceStore
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.maggma.gridfs import GridFSWrapper
from prefect_builders.stores.maggma.inspection import (
    inherits,
    remember_passwords,
    server_side,
)
from prefect_builders.stores.maggma.json_store import JSONWrapper
from prefect_builders.stores.maggma.wrappers import (
    MethodWrapper,
    MongoWrapper,
    Wrapper,
)
from prefect_builders.stores.seams import BaseSink, Source

METHODS = ("connect", "close", "query", "update", "remove_docs")
CACHE = "_prefect_builders_wrapper"


class CachedWrapper:
    """A wrapper, left on the store that it wraps. A pickle of that store's attributes drops it."""

    def __init__(self, wrapper: Wrapper | SourceStore | SinkStore | None = None) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedWrapper, ()


class AliasingWrapper(MethodWrapper):
    """maggma's `AliasingStore`, whose documents and siblings are those of the store inside it."""

    @property
    def in_memory(self) -> bool:
        return as_store(self.wrapped.store).in_memory

    @property
    def codec(self) -> Codec:
        return as_store(self.wrapped.store).codec

    def sibling(self, suffix: str, key: str) -> Store:
        return as_store(self.wrapped.store).sibling(suffix, key)


def is_store(obj: Any) -> bool:
    """Return whether `obj` is a store, a source or a sink, or has maggma's store interface."""
    if issubclass(type(obj), Source | BaseSink):
        return True
    # On the class, because some objects make up any attribute that is asked for.
    has_methods = all(hasattr(type(obj), name) for name in METHODS)
    return has_methods and hasattr(obj, "key") and hasattr(obj, "last_updated_field")


def as_store(obj: Any) -> Store:
    """Return one of our stores as it is, or a foreign one in a wrapper.

    A foreign store gets the same wrapper each time.
    """
    if isinstance(obj, Store):
        return obj
    if not is_store(obj):
        raise StoreConfigurationError(f"expected a store, got {type(obj).__name__}")
    cached: CachedWrapper = vars(obj).get(CACHE, CachedWrapper())
    if cached.wrapper is not None and cached.wrapper.wrapped is obj:
        return cached.wrapper
    # An S3 store, for one, holds another store as its index.
    for store in (obj, *filter(is_store, vars(obj).values())):
        remember_passwords(store)
    wrapper = _wrap(obj)
    vars(obj)[CACHE] = CachedWrapper(wrapper)
    return wrapper


def _wrap(obj: Any) -> Wrapper | SourceStore | SinkStore:
    if isinstance(obj, Source | BaseSink):
        return _adapt(obj)
    if inherits(obj, "GridFSStore"):
        return GridFSWrapper(obj)
    if inherits(obj, "JSONStore"):
        return JSONWrapper(obj)
    if inherits(obj, "AliasingStore"):
        return AliasingWrapper(obj)
    # A subclass may change what its methods do, so only maggma's own class is bypassed.
    plain = type(obj).__module__ == "maggma.stores.mongolike"
    return MongoWrapper(obj) if plain and server_side(obj) is not None else MethodWrapper(obj)


def _adapt(obj: Source | BaseSink) -> SourceStore | SinkStore:
    """Return the adapter for an object that has only one of a store's roles."""
    kind = type(obj).__name__
    if not isinstance(getattr(obj, "key", None), str):
        raise StoreConfigurationError(f"{kind} must set `key` to the field that identifies a row.")
    if isinstance(obj, Source) and isinstance(obj, BaseSink):
        raise StoreConfigurationError(
            f"{kind} is both a Source and a BaseSink. Make two classes, or subclass Store."
        )
    if isinstance(obj, Source):
        return SourceStore(obj)
    if not is_store(getattr(obj, "state", None)):
        raise StoreConfigurationError(
            f"{kind} must set `state` to a store for the builder's records, such as "
            "SQLiteStore('state.db', 'products')."
        )
    return SinkStore(obj, as_store(obj.state))
