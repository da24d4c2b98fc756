"""maggma's stores, or any that look like them, behind our `Store` interface."""

from typing import Any

from prefect_builders.errors import StoreConfigurationError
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

METHODS = ("connect", "close", "query", "update", "remove_docs")
CACHE = "_prefect_builders_wrapper"


class CachedWrapper:
    """A wrapper, left on the store that it wraps. A pickle of that store's attributes drops it."""

    def __init__(self, wrapper: Wrapper | None = None) -> None:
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
    """Whether `obj` is one of our stores or has maggma's store interface."""
    # On the class, because some objects make up any attribute that is asked for.
    has_methods = all(hasattr(type(obj), name) for name in METHODS)
    return has_methods and hasattr(obj, "key") and hasattr(obj, "last_updated_field")


def as_store(obj: Any) -> Store:
    """One of our stores as it is, or a foreign one in a wrapper, which is the same each time."""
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


def _wrap(obj: Any) -> Wrapper:
    if inherits(obj, "GridFSStore"):
        return GridFSWrapper(obj)
    if inherits(obj, "JSONStore"):
        return JSONWrapper(obj)
    if inherits(obj, "AliasingStore"):
        return AliasingWrapper(obj)
    # A subclass may change what its methods do, so only maggma's own class is bypassed.
    plain = type(obj).__module__ == "maggma.stores.mongolike"
    return MongoWrapper(obj) if plain and server_side(obj) is not None else MethodWrapper(obj)
