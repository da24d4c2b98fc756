"""Stores that live in one process (memory, a JSON file) are not copied: workers get proxies.

A worker's calls on such a store travel to the supervisor, which makes them on the real one.
"""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime
from enum import Enum
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from prefect_builders import limits
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.bulk import BulkAccess
from prefect_builders.stores.documents.conversion import CODEC, Codec

_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict, set, datetime, Enum)
_ENGINE_MEMBERS = {name for name in vars(BulkAccess) if name not in BulkAccess.__abstractmethods__}
_ENGINE_MEMBERS.add("sibling")
"""The members that only our own stores have, and that another library's gets from its wrapper."""


class StoreServer:
    """The supervisor's side: makes a worker's calls on the objects behind its proxies."""

    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self._dumps = dumps
        self._objects: dict[int, Any] = {}
        self._cursors: dict[int, Iterator[Any]] = {}
        self._numbers = count()
        self._lock = threading.RLock()  # other people's stores may not be thread-safe
        self.has_proxies = False

    def name(self, value: Any) -> int:
        """Return a token for the object, and keep it alive so that the token stays its own."""
        self._objects[id(value)] = value
        return id(value)

    def token_for_proxy(self, value: Any) -> int:
        """Return the object's token, and note that workers now depend on this process."""
        self.has_proxies = True
        return self.name(value)

    def serve(self, action: str, token: int, *details: Any) -> bytes:
        """Answer a worker's request with a pickle of whether it succeeded, and value or error."""
        actions: dict[str, Callable[..., Any]] = {
            "get": self._get,
            "call": self._call,
            "page": self._page,
        }
        with self._lock:
            try:
                answer = actions[action](token, *details)
                return self._dumps((True, answer))
            except Exception as error:  # noqa: BLE001 - raised again in the worker
                return self._dumps((False, error))

    def _attribute(self, token: int, name: str) -> Any:
        owner = self._objects[token]
        if is_store(owner) and (name in _ENGINE_MEMBERS or not hasattr(owner, name)):
            return getattr(as_store(owner), name)
        return getattr(owner, name)

    def _get(self, token: int, name: str) -> Any:
        """Return an attribute: plain data as it is, and anything else as a stand-in."""
        value = self._attribute(token, name)
        if isinstance(value, _PLAIN) or is_store(value):
            return value
        if callable(value) and hasattr(value, "__self__"):
            return _Method(token, name)
        return Proxy(self.token_for_proxy(value))

    def _call(self, token: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method. An iterator stays here, and the worker gets its rows a page at a time."""
        method = self._attribute(token, name)
        result = method(*args, **kwargs)
        if not isinstance(result, Iterator):
            return result
        number = next(self._numbers)
        self._cursors[number] = result
        rows, has_more = self._page(number)
        return _Cursor(number, rows, has_more)

    def _page(self, number: int) -> tuple[list[bytes], bool]:
        """Return a cursor's next rows, each pickled, and whether more may follow."""
        rows = []
        size = 0
        for row in self._cursors[number]:
            rows.append(pickle.dumps(row))
            size += len(rows[-1])
            if len(rows) >= limits.PROXY_PAGE_ROWS or size >= limits.PROXY_PAGE_BYTES:
                return rows, True
        del self._cursors[number]
        return rows, False


class Proxy:
    """The worker's side: stands in for an object that stayed with the supervisor."""

    request: ClassVar[Callable[..., bytes]]  # It is set when the worker process starts.

    def __init__(self, token: int) -> None:
        self._proxy_token = token

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ask("get", self._proxy_token, name)


def _ask(*question: Any) -> Any:
    """Send a request to the `StoreServer`, and return its answer or raise its error."""
    succeeded, answer = pickle.loads(Proxy.request(*question))
    if not succeeded:
        raise answer
    return answer


class _Method:
    """Stands in for a method of an object that stayed with the supervisor."""

    def __init__(self, token: int, name: str) -> None:
        self.token = token
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _ask("call", self.token, self.name, args, kwargs)


class _Cursor(Iterator[Any]):
    """Stands in for an iterator that stayed with the supervisor."""

    def __init__(self, number: int, rows: list[bytes], has_more: bool) -> None:
        self.number = number
        self.rows = deque(rows)
        self.has_more = has_more

    def __next__(self) -> Any:
        if not self.rows and self.has_more:
            rows, self.has_more = _ask("page", self.number)
            self.rows.extend(rows)
        if not self.rows:
            raise StopIteration
        return pickle.loads(self.rows.popleft())


def _forwarded(name: str) -> Any:
    """Declare a method whose calls go to the real store."""
    return property(lambda self: _Method(self._proxy_token, name))


def _fetched(name: str) -> Any:
    """Declare an attribute whose value is fetched from the real store each time."""
    return property(lambda self: _ask("get", self._proxy_token, name))


class StoreProxy(Proxy, Store):
    """Stands in for a store. It validates and encodes here, and leaves the rest to its owner."""

    def __init__(self, token: int, fields: dict[str, str], validator: Any) -> None:
        Proxy.__init__(self, token)
        Store.__init__(self, fields["key"], fields["last_updated_field"], validator=validator)

    def connect(self, force_reset: bool = False) -> None:
        """The owner connects the store."""

    def close(self) -> None:
        """The owner closes the store."""

    @cached_property
    def codec(self) -> Codec:
        codec: Codec = _ask("get", self._proxy_token, "codec")
        return CODEC if codec == CODEC else codec  # The default is known by its identity.

    max_document_bytes: Any = cached_property(
        lambda self: _ask("get", self._proxy_token, "max_document_bytes")
    )
    takes_bare_results: Any = cached_property(
        lambda self: _ask("get", self._proxy_token, "takes_bare_results")
    )
    name = _fetched("name")
    identity = _fetched("identity")
    declares_revisions = _fetched("declares_revisions")
    last_updated = _fetched("last_updated")
    count = _forwarded("count")
    query = _forwarded("query")
    query_one = _forwarded("query_one")
    distinct = _forwarded("distinct")
    groupby = _forwarded("groupby")
    update = _forwarded("update")
    remove_docs = _forwarded("remove_docs")
    ensure_index = _forwarded("ensure_index")
    exists = _forwarded("exists")
    sibling = _forwarded("sibling")
    scan = _forwarded("scan")
    columns = _forwarded("columns")
    fetch_pages = _forwarded("fetch_pages")
    put = _forwarded("put")
    replace_if = _forwarded("replace_if")
    delete = _forwarded("delete")
    prepare = _forwarded("prepare")
    lacks_index = _forwarded("lacks_index")
    may_hold = _forwarded("may_hold")
