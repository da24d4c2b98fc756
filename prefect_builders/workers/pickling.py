"""The picklers for values on their way to a worker process, and on their way back.

A pool is given a `PickledPayload`, which holds the builder's pickle. Code travels in one of two
ways: *by value*, as a copy inside the pickle, or by name, so that the worker imports it. A *loose
file* is a module that is in no package and is not installed.
"""

from __future__ import annotations

import decimal
import functools
import io
import marshal
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from prefect_builders.errors import NotPortable
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.maggma.inspection import connect, portable
from prefect_builders.stores.seams import Endpoint
from prefect_builders.workers.faults import headline
from prefect_builders.workers.store_proxies import StoreProxy, StoreServer

INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PREFECT = ("prefect.", "prefect_builders.flows.")
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_SCHEMA_HOLDERS = ("SchemaValidator", "SchemaSerializer")
_CACHED_FUNCTION = type(functools.cache(len))
_PICKLE_PROTOCOL = 5
_registry_lock = threading.RLock()  # cloudpickle's list of by-value modules is global.
_open_stores: dict[int, Any] = {}
"""The stores that have arrived in this worker, by their tokens."""


@functools.lru_cache(maxsize=1024)
def _travels_by_value(module: ModuleType) -> bool:
    """Say whether this is a loose file of the user's, or a module of theirs that uses Prefect."""
    file = getattr(module, "__file__", None)
    package, _, _ = module.__name__.partition(".")
    if not file or package in ("prefect", "prefect_builders"):
        return False
    # Prefect loads a deployment's script as a package of its own, under a name that may be made up.
    is_script = module.__package__ == module.__name__ and not file.endswith("__init__.py")
    if (is_script or not module.__package__) and not file.startswith(INSTALLED):
        return True
    return any(map(_is_from_prefect, vars(module).values()))


def _is_from_prefect(value: Any) -> bool:
    """Say whether Prefect or our flows define this class or function, or this object's class."""
    defined = value if isinstance(value, type | FunctionType) else type(value)
    return str(defined.__module__).startswith(_PREFECT)


class PickledPayload:
    """An object packed for workers, and the server of the stores that cannot travel with it.

    Code from a loose file travels by value, as code from a script or a notebook does. Importing
    the file again in each worker would repeat its side effects and could import Prefect.

    `pack(payload, self)` may give something to pickle in its place.

    Attributes
    ----------
    environment : dict, optional
        The environment as it was at packing, with which workers on this machine start.
    """

    def __init__(
        self, payload: Any, pack: Callable[[Any, PickledPayload], Any] = lambda payload, _: payload
    ) -> None:
        def packed() -> bytes:
            call = PickledCall(_with_decimals, decimal.getcontext(), pack(payload, self))
            return self.dumps(call)

        self.store_server = StoreServer(self.dumps)
        self.environment: dict[str, str] | None = dict(os.environ)
        self._by_value = True
        try:
            self.data = packed()
        except NotPortable:
            # A global such as an open client cannot be copied, but importing the file remakes it.
            self._by_value = False
            self.data = packed()

    def copies(self, module: ModuleType | None) -> bool:
        """Say whether a worker gets a copy of the module's code, and does not import it."""
        if module is None or module.__name__ == "__main__":
            return True
        return self._by_value and _travels_by_value(module)

    def dumps(self, value: Any, address_of: Callable[[Any], Any] | None = None) -> bytes:
        """Pickle a value. An object with an address is not copied: that is its persistent id."""
        with _registry_lock, ExitStack() as undo:

            def new_pickler(file: io.BytesIO) -> _ToWorker:
                arguments = (file, self.store_server, self._by_value, undo)
                if address_of:
                    return _WithAddresses(address_of, *arguments)
                return _ToWorker(*arguments)

            return _dump(value, new_pickler)

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data, "_by_value": self._by_value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.data = state["data"]
        self._by_value = state["_by_value"]
        self.store_server = StoreServer(self.dumps)
        self.environment = None  # Workers on another machine start with that machine's own.


class PickledCall:
    """A call that is made when it is unpickled, after its arguments have been, in their order."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _with_decimals(context: decimal.Context, payload: Any) -> Any:
    """Give the worker the program's decimal precision and rounding, which change results."""
    decimal.setcontext(context)
    return payload


def dumps_for_supervisor(value: Any) -> bytes:
    """Pickle a worker's answer for its supervisor."""
    return _dump(value, _ToSupervisor)


def _dump(value: Any, pickler: Callable[[io.BytesIO], Any]) -> bytes:
    file = io.BytesIO()
    try:
        pickler(file).dump(value)
    except Exception as error:  # noqa: BLE001 - `__reduce__` may raise anything
        raise NotPortable(f"cannot be sent between processes ({headline(error)})") from None
    return file.getvalue()


class _ToWorker(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's objects, with special care for those that cloudpickle would get wrong.

    `undo` collects the changes to cloudpickle's registry that must be taken back afterwards.
    """

    def __init__(
        self, file: io.BytesIO, store_server: StoreServer, by_value: bool, undo: ExitStack
    ) -> None:
        super().__init__(file)
        self.store_server = store_server
        self.by_value = by_value
        self.undo = undo

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type | FunctionType):
            self._carry(sys.modules.get(value.__module__))
        elif kind is CodeType:  # cloudpickle would drop the file's name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        elif kind in _LOCKS:
            return _new_lock, (_LOCKS[kind],)
        elif kind is _CACHED_FUNCTION and self._carry(sys.modules.get(value.__module__)):
            # Its function comes afterwards, as state, because it may call itself by name.
            return _Recached, (), (value.__wrapped__, value.cache_parameters())
        elif getattr(kind.__getstate__, "__module__", "") == "maggma.core.builder":
            # maggma would rerun the constructor, which loses what was set since.
            # The parts are: the maker, its arguments, the state, no items, and the state's setter.
            return object.__new__, (kind,), vars(value), None, None, _set_attributes
        elif kind.__name__ in _SCHEMA_HOLDERS and kind.__module__.startswith("pydantic_core"):
            # Models that refer to each other share parts of their schemas. Pickle would make one
            # model's validator while it is still filling in such a part for the other.
            make, arguments = value.__reduce__()
            return make, _unshared(arguments)
        elif is_store(value):
            return self._reduce_store(value)
        return super().reducer_override(value)

    def _carry(self, module: ModuleType | None) -> bool:
        """Have the module's code pickled by value if it should be, and return whether it is."""
        if module is None or module.__name__ == "__main__":
            return True
        if not _travels_by_value(module):
            return False
        if not self.by_value:
            if not _is_importable(module):
                raise ImportError(f"{module.__file__} has a global that cannot be pickled")
            return False
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return True

    def _reduce_store(self, store: Any) -> Any:
        """Return how to pickle a store.

        A store that lives in this process becomes a proxy. Any other is opened by the worker.
        """
        fields = {"key": store.key, "last_updated_field": store.last_updated_field}
        if not as_store(store).shared:
            return StoreProxy, (self.store_server.token_for_proxy(store), fields, store.validator)
        recipe = (
            store.__reduce_ex__(_PICKLE_PROTOCOL)
            if isinstance(store, Endpoint)
            else portable(store)
        )
        return _open_store, (self.store_server.name(store), _Recipe(recipe), fields)


def _is_importable(module: ModuleType) -> bool:
    """Say whether a module is named after its file, so that a worker can import it by that name."""
    _, _, name = module.__name__.rpartition(".")
    return Path(module.__file__ or "").name in (f"{name}.py", "__init__.py")


class _WithAddresses(_ToWorker):
    """Pickles an object that has an address as that address, and so does not copy it."""

    def __init__(self, address_of: Callable[[Any], Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._address_of = address_of

    def persistent_id(self, value: Any) -> Any:
        return self._address_of(value)


class _ToSupervisor(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a worker's results and notes."""

    def reducer_override(self, value: Any) -> Any:
        # A class that came by value goes home by name: a copy would overwrite the original.
        named = isinstance(value, type) and "<locals>" not in value.__qualname__
        if named and (value.__module__ == "__main__" or value.__module__ not in sys.modules):
            return _look_up, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


class _Recipe:
    """Pickles as whatever its reduce value describes."""

    def __init__(self, reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Any:
        make, arguments, *rest = self.reduced
        return (_call, (make, arguments), *rest)


class _Recached:
    """Stands in for a function under `functools.lru_cache`, with an empty cache."""

    def __setstate__(self, state: tuple[Callable[..., Any], dict[str, Any]]) -> None:
        function, parameters = state
        self._cached = functools.lru_cache(**parameters)(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._cached(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cache_"):
            return getattr(self._cached, name)
        raise AttributeError(name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _unshared(value: Any) -> Any:
    """Copy the dicts, lists and tuples in a value, and nothing else."""
    if type(value) is dict:
        return {key: _unshared(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_unshared, value))
    return value


def _call(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return make(*arguments)


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _look_up(module: str, name: str) -> Any:
    """Return the class with this qualified name from a module that is already imported."""
    return functools.reduce(getattr, name.split("."), sys.modules[module])


def _open_store(token: int, copy: Any, fields: dict[str, str]) -> Any:
    """Return this worker's one copy of a store, so that it has one connection to it."""
    store = _open_stores.setdefault(token, copy)
    for name, value in fields.items():
        if getattr(store, name) != value:
            setattr(store, name, value)
    if not isinstance(store, Store):
        connect(store)  # Our own stores connect when they are first used.
    return store
