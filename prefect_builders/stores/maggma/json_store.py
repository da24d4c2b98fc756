"""The wrapper for maggma's `JSONStore`."""

from collections.abc import Sequence
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.base import Store
from prefect_builders.stores.local.json_store import JSONStore
from prefect_builders.stores.maggma.wrappers import MethodWrapper


class JSONWrapper(MethodWrapper):
    """maggma's `JSONStore`. Its name and its siblings are those of ours for the same files."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self._files = JSONStore(wrapped.paths)
        self._began_empty = False

    @property
    def name(self) -> str:
        return self._files.name

    @property
    def identity(self) -> str:
        return self._files.identity

    def exists(self) -> bool:
        return self._files.exists()

    def sibling(self, suffix: str, key: str) -> Store:
        return self._files.sibling(suffix, key)

    def connect_without_creating(self) -> None:
        with self._lock:
            if self.wrapped._coll is None and not self.exists():
                if self.wrapped.read_only:
                    raise StoreConfigurationError(f"cannot read {self.name}: there is no such file")
                # Connected as a store in memory, it has no cause to create its file.
                bases = type(self.wrapped).__mro__
                [memory] = [base for base in bases if base.__name__ == "MemoryStore"]
                vars(memory)["connect"](self.wrapped)
                self._began_empty = True
            elif self._began_empty and self.exists():
                self.wrapped._coll = None  # Connecting then reads the file.
                self._began_empty = False
            self.connect()

    def _connected_store(self) -> Any:
        if not self._open:
            self.connect_without_creating()
        return self.wrapped

    def close(self) -> None:
        super().close()
        self._files.close()

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        if not self.exists():
            self._connected_store().update_json_file()
        super().prepare(covering, unique=unique)
