"""`JSONStore`: documents in JSON files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.bulk import key_of
from prefect_builders.stores.documents.arguments import Criteria
from prefect_builders.stores.documents.conversion import Fallback
from prefect_builders.stores.documents.encoding import Page, jsonable, to_bson
from prefect_builders.stores.documents.field_edits import EditOutcome, FieldEdit
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.timestamps import remainder, to_datetime
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.feed import NoFeed
from prefect_builders.stores.local import bson_files, json_files
from prefect_builders.stores.local.sqlite_collection import Collection
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase
from prefect_builders.stores.local.store import LocalStore, SQLiteStore

SAVE_SECONDS = 3
SAVE_PAUSE_FACTOR = 10
"""While writes are deferred, the pause after a save is at least this many times its duration."""

File = str | os.PathLike[str]


class FileLocation(NamedTuple):
    """Where a document is in its file, for an error's message."""

    path: Path
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class JSONStore(LocalStore):
    """Documents from JSON files, held in memory.

    A file holds an array, one object or JSON Lines, in plain, Extended or monty JSON. It may be
    compressed (``.gz``, ``.bz2``, ``.xz``). Documents have an ``_id`` only if the file gives one.
    A ``.bson`` file of mongodump's can be read too.

    Parameters
    ----------
    paths
        One file or several.
    read_only
        If false, there must be one file, and each change rewrites it atomically.
    serialization_option
        orjson options for writing, such as ``orjson.OPT_INDENT_2``.
    serialization_default
        Converts values that could not be stored otherwise.
    encoding
        The files' encoding, if not UTF-8.
    **kwargs
        The arguments of `Store`.
    """

    # The state of one reading of the files. A pickle leaves it out and reads them again.
    _loaded: Collection | None = None
    _versions: list[Any] | None = None
    _exact_times: dict[Any, datetime] | None = None
    _recheck = False  # The files may have changed since the store was closed.
    _unsaved = False
    _is_json_lines = False
    _deferrals = 0
    _save_after = 0.0

    def __init__(
        self,
        paths: File | Sequence[File],
        read_only: bool = True,
        serialization_option: int | None = None,
        serialization_default: Callable[[Any], Any] | None = None,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not listed or (len(listed) > 1 and not read_only):
            needed = "a file" if read_only else "exactly one file to be writable"
            raise StoreConfigurationError(f"JSONStore needs {needed}, and got {len(listed)}")
        self.paths = [Path(path).expanduser().resolve() for path in listed]
        if not read_only and bson_files.is_bson(self.paths[0]):
            raise StoreConfigurationError(
                f"{self.paths[0]} is a BSON file, which can only be read. Write to a .json or "
                ".jsonl file, or to a SQLiteStore."
            )
        self.read_only = read_only
        self.encoding = encoding
        self.serialization_option = serialization_option
        self.serialization_default = serialization_default
        super().__init__(**kwargs)

    @property
    def name(self) -> str:
        others = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return self.paths[0].name + others

    @property
    def identity(self) -> str:
        return "json://" + "|".join(sorted(map(str, self.paths)))

    def connect(self, force_reset: bool = False) -> None:
        """Read the files, unless they are unchanged. A writable store creates a missing file."""
        with self._lock:
            fresh = force_reset or self._loaded is None or self._recheck
            self._refresh(force_reset)
            if fresh and not self.read_only:
                self._create()

    def connect_without_creating(self) -> None:
        with self._lock:
            if not self.exists():
                self._refresh()
            self.connect()

    def _refresh(self, force: bool = False) -> None:
        with self._lock:
            if not self._unsaved and (force or self._versions != self._file_versions()):
                self._load()
            self._recheck = False

    def _create(self) -> None:
        if not self.exists():
            with self._changing():
                self._unsaved = True

    def close(self) -> None:
        with self._lock:
            self._save()
            self._recheck = True
            for sibling in self._siblings.values():
                sibling.close()

    def exists(self) -> bool:
        return self._unsaved or all(path.exists() for path in self.paths)

    def _new_sibling(self, suffix: str) -> SQLiteStore:
        return SQLiteStore(f"{self.paths[0]}.builders.db", suffix)

    def scan(
        self, by: str, fields: Sequence[str], criteria: Criteria = None, *, few: bool = False
    ) -> Iterator[Document]:
        docs = super().scan(by, [self.key, *fields], criteria)
        return map(self._with_exact_time, docs)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        for page in super().with_bson(criteria, paths):
            if self._exact_times:
                docs = list(map(self._with_exact_time, page.documents))
                yield Page(docs, list(map(to_bson, docs)))
            else:
                yield page

    def _with_exact_time(self, doc: Document) -> Document:
        """Restore the digits that BSON cuts from a time, or a builder could miss a change."""
        if self._exact_times:
            exact = self._exact_times.get(order_key(get_path(doc, self.key)))
            if exact and to_datetime(exact) == get_path(doc, self.last_updated_field):
                set_path(doc, self.last_updated_field, exact)
        return doc

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        self._create()
        super().prepare(covering, unique=unique)

    def replace_if(self, document: Document, condition: Document | None) -> bool:
        with self._changing():
            written = super().replace_if(document, condition)
            self._unsaved |= written
        return written

    def edit_fields(self, edits: Sequence[FieldEdit]) -> EditOutcome:
        with self._changing():
            outcome = super().edit_fields(edits)
            self._unsaved |= outcome.made > 0
        return outcome

    def feed(self) -> NoFeed:
        return NoFeed("a JSON file keeps no record of its changes")

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with self._lock:
            if not self._deferrals:
                self._save_after = time.monotonic() + SAVE_SECONDS
            self._deferrals += 1
        try:
            yield
        finally:
            with self._lock:
                self._deferrals -= 1
                if not self._deferrals:
                    self._save()

    @property
    def _documents(self) -> Collection:
        if self._loaded is None or self._recheck:
            self._refresh()
        assert self._loaded is not None
        return self._loaded

    @property
    def _fallback(self) -> Fallback | None:  # type: ignore[override]
        return self.serialization_default

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        with self._changing():
            self._unsaved = True
            return super()._replace(fields, rows)

    def _remove(self, criteria: Document, also: Callable[[Document], bool]) -> None:
        with self._changing():
            self._unsaved |= self._documents.remove(criteria, self.key, also)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Surround a change to the documents, and save the file afterwards unless deferred."""
        if self.read_only:
            raise StoreConfigurationError(
                f"{self.name} is read-only. Set read_only=False to write."
            )
        with self._lock:
            self._refresh()  # What others wrote since the last reading must not be lost.
            yield
            if not self._deferrals or time.monotonic() >= self._save_after:
                self._save()

    def _file_versions(self) -> list[Any]:
        """Return a value for each file that changes whenever the file does."""
        versions: list[Any] = []
        for path in self.paths:
            if path.exists():
                found = path.stat()
                versions.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
            else:
                versions.append(None)
        return versions

    def _load(self) -> None:
        versions = self._file_versions()
        indexes = self._loaded.indexes().values() if self._loaded else ()
        loaded = Collection(SQLiteDatabase(), "json", adds_ids=False)
        loaded.load(self._read(), indexes)
        self._loaded = loaded
        self._versions = versions

    def _read(self) -> Iterator[bytes]:
        """Yield the BSON of every document in the files, and check their keys."""
        places: dict[Any, FileLocation] = {}
        warned = False
        self._exact_times = {}
        for path in self.paths:
            for place, doc in self._documents_in(path):
                try:
                    yield self._encode(self._with_time(doc), (), validate=self.read_only)[0]
                except InvalidDocument as error:
                    raise StoreConfigurationError(f"{place}: {error}") from None
                stamp = get_path(doc, self.last_updated_field)
                if isinstance(stamp, datetime) and remainder(stamp):
                    self._exact_times[order_key(get_path(doc, self.key))] = stamp
                problem = self._key_problem(doc, place, places)
                if not problem or warned:
                    continue
                if self.read_only:
                    raise StoreConfigurationError(f"{place}: {problem}")
                # `update(key=...)` writes such files, so a writable store must read them back.
                self.logger.warning("%s: %s", place, problem)
                warned = True

    def _documents_in(self, path: Path) -> Iterator[tuple[FileLocation, Document]]:
        if bson_files.is_bson(path):
            return ((FileLocation(path, "document", at), doc) for at, doc in bson_files.parse(path))
        absent = not self.read_only and not path.exists()
        text = "" if absent else json_files.read_text(path, self.encoding)
        self._is_json_lines = json_files.is_lines(text, path)
        if self.read_only and not self._is_json_lines and not text.strip():
            # Read as no documents, a failed export could empty a target of its "orphans".
            raise StoreConfigurationError(f"{path} is empty. For no documents, write [].")
        return (
            (FileLocation(path, "line", line), doc) for line, doc in json_files.parse(text, path)
        )

    def _key_problem(
        self, doc: Document, place: FileLocation, places: dict[Any, FileLocation]
    ) -> str | None:
        """Describe a missing or repeated key. `places` collects where each key was first seen."""
        try:
            key = key_of(doc, self.key)
        except InvalidDocument as error:
            return str(error)
        first = places.setdefault(order_key(key), place)
        if first is place:
            return None
        return (
            f"{self.key} {key!r} is repeated from {first}. "
            "Remove one, or set key= to a field that is unique."
        )

    def _save(self) -> None:
        if not self._unsaved or self._loaded is None:
            return
        import orjson

        if self._versions != self._file_versions():
            self._unsaved = False
            self._recheck = True
            raise StoreConfigurationError(
                f"{self.paths[0]} was changed by something else, so the latest writes were not "
                "saved over it. Write them again, and use a SQLiteStore for several writers."
            )
        started = time.monotonic()
        option = (self.serialization_option or 0) & ~orjson.OPT_APPEND_NEWLINE
        if self._is_json_lines:  # Each document must stay on one line.
            option &= ~orjson.OPT_INDENT_2
        texts = (
            orjson.dumps(jsonable(doc, keep_longs=True), option=option).decode()
            for _, doc, _ in self._loaded.find({}, self.key)
        )
        json_files.write(self.paths[0], texts, self._is_json_lines, self.encoding)
        self._unsaved = False
        self._versions = self._file_versions()
        ended = time.monotonic()
        self._save_after = ended + max(SAVE_SECONDS, SAVE_PAUSE_FACTOR * (ended - started))

    def __getstate__(self) -> dict[str, Any]:
        reading = ("_loaded", "_versions", "_exact_times", "_unsaved", "_deferrals", "_save_after")
        return {
            name: value for name, value in super().__getstate__().items() if name not in reading
        }
