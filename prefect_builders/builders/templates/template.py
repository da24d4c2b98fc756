"""What the templates have in common."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from prefect_builders.builders.base import Builder, grouper
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Failure, Plan
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint.parts import fingerprint
from prefect_builders.incremental.lineage import Lineage
from prefect_builders.incremental.planner import Survey, failures
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers.faults import headline, user_traceback


class Template(Builder):
    """A builder that applies `unary_function` to stale items, and keeps the books itself.

    Parameters
    ----------
    query : dict, optional
        Build only from source documents that match.
    projection : list of str, optional
        Read only these fields, beside the key and `last_updated`.
    delete_orphans : bool
        Remove target documents whose source is gone or has left the query.
    timeout : float
        Seconds after which an item is killed and recorded as failed. 0 is no limit.
    store_process_time : bool
        Record the seconds that each item took in `_process_time`.
    retry_failed : bool
        Try failed items again in every run, even if nothing changed.
    compare_content : bool
        Notice edits that leave `last_updated` alone. Planning then reads the whole source.
    name : str, optional
        Names the flow, and tells this builder's documents from others' in a shared target.
    version : optional
        Change it to rebuild everything. While it is None, any change to the code does.

    `name` and `version` can be class attributes too. The members that start with `build_` are the
    engine's; the prefix keeps them clear of the names in users' subclasses.
    """

    version: Any = None
    name: str = "Template"
    build_keys: list[tuple[Any, Any]] | None = None
    """The keys, each with its hint, that one of `prechunk`'s chunks restricts `get_items` to."""
    build_items: Iterator[Any] | None = None
    """The items that the engine has read, on their way through an overridden `get_items`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(
        self,
        sources: Store | Iterable[Store],
        target: Store,
        query: Document | None = None,
        projection: list[str] | None = None,
        delete_orphans: bool = False,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = False,
        compare_content: bool = False,
        name: str | None = None,
        version: Any = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(projection, str) or (
            isinstance(projection, Mapping) and not all(projection.values())
        ):
            raise ConfigurationError(
                f"projection must list the fields to read, not {projection!r}."
            )
        if not isinstance(query, Mapping | None):
            raise ConfigurationError(f"query must be a dict, not {query!r}.")
        self.target = target
        self.query = query
        self.projection = projection
        self.delete_orphans = delete_orphans
        self.store_process_time = store_process_time
        self.retry_failed = retry_failed
        self.compare_content = compare_content
        self.kwargs = getattr(self, "kwargs", kwargs)
        if name:
            self.name = name
        if version is not None:
            self.version = version
        super().__init__(sources, [target], timeout=timeout or None, **kwargs)

    @abstractmethod
    def unary_function(self, item: Any) -> Any:
        """Return the fields of the item's target document."""

    @abstractmethod
    def build_lineage(self) -> Lineage:
        """How the target derives from the sources."""

    @abstractmethod
    def build_envelope(self, item: Any) -> Document:
        """The fields that the target document has whatever the function does, by dotted path."""

    def build_fingerprint(self) -> str:
        """A digest of the parameters, the projection, and `version` or else the code."""
        return fingerprint(self, {"projection": sorted(self.projection or ())}).digest

    def ensure_indexes(self) -> None:
        """Make the indexes that reading, writing and planning need. An override may add more."""
        lineage = self.build_lineage()
        lineage.prepare()
        lineage.prepare_sources()

    def plan(self, **options: Any) -> Plan:
        """What `run` would do with these options, and why. Nothing is written."""
        with Survey(self, Options(**options)) as survey:
            return survey.plan()

    def failures(self) -> Iterator[Failure]:
        """This builder's failure records."""
        return failures(self)

    def prechunk(self, number_splits: int) -> Iterator[dict[str, Any]]:
        """Split the stale items. Flows use the same plan directly, without listing every key."""
        with Survey(self, Options()) as survey:
            for work in survey.work.split(number_splits):
                yield {"build_keys": [(key, hint) for key, _, hint in work]}

    def get_items(self) -> Iterator[Any]:
        """The stale items. An override may alter or filter what `super().get_items()` gives."""
        if self.build_keys is not None:
            yield from (item for _, _, item, _ in self.build_lineage().read(self.build_keys))
            return
        if self.build_items is not None:
            yield from self.build_items
            return
        with Survey(self, Options()) as survey:
            self.total = len(survey.work)
            for work in grouper(survey.work, self.chunk_size):
                wanted = [(key, hint) for key, _, hint in work]
                yield from (item for _, _, item, _ in survey.lineage.read(wanted))

    def process_item(self, item: Any) -> Any:
        """The item's target document, or its failure record."""
        envelope, started = self.build_envelope(item), time.perf_counter()
        try:
            return self.build_documents(self.unary_function(item), envelope, started)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            record = self.build_failure(envelope, headline(error), user_traceback(error))
            return self._timed(record, started)

    def build_documents(self, result: Any, envelope: Document, started: float) -> Any:
        """Put the function's result into its envelope."""
        fields = as_fields(result)
        fields.setdefault("state", "successful")
        return self._timed(enclose(fields, envelope), started)

    def build_failure(self, envelope: Document, error: str, traceback: str = "") -> Document:
        fields = {"state": "failed", "error": error, "_bt": datetime.now(UTC)}
        return enclose({**fields, marks.FIELD: {"error": error, "traceback": traceback}}, envelope)

    def _timed(self, document: Document, started: float) -> Document:
        document["_bt"] = datetime.now(UTC)
        if self.store_process_time:
            document["_process_time"] = time.perf_counter() - started
        return document

    def update_targets(self, items: list[Any]) -> None:
        self.target.update(items)


def as_fields(result: Any) -> Document:
    """A copy of the function's result, without the fields that belong to one stored document."""
    if type(result) is not dict and not isinstance(result, Mapping):
        exports = (getattr(result, name, None) for name in ("model_dump", "as_dict", "_asdict"))
        export = next(filter(None, exports), None)
        if not (export or hasattr(result, "__dataclass_fields__")):
            what = "None" if result is None else f"a {type(result).__name__}"
            raise TypeError(f"the function must return a dict of fields, and it returned {what}")
        result = (
            export() if export else {n: getattr(result, n) for n in result.__dataclass_fields__}
        )
    fields = dict(result)
    for name in ("_id", marks.FIELD, "_process_time"):
        fields.pop(name, None)
    return fields


def enclose(fields: Document, envelope: Document) -> Document:
    """The fields with the envelope's values set over them. Neither is altered."""
    if "." not in "".join(envelope):
        return {**envelope, **fields, **envelope}
    document = dict(fields)
    for path, value in envelope.items():
        *parents, name = path.split(".")
        inner = document
        for parent in parents:
            inner[parent] = dict(inner[parent]) if isinstance(inner.get(parent), dict) else {}
            inner = inner[parent]
        inner[name] = value
    return document
