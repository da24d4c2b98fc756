"""`Shape`, the base class that turns a function's result into target documents.

For a map, the item `{"sku": 7, "price": 2}` and the result `{"tax": 0.4}` give the document
`{"sku": 7, "tax": 0.4, "state": "successful", ...}`. Each template makes its shape in
`build_shape`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from prefect_builders.errors import RetryLater
from prefect_builders.incremental import marks
from prefect_builders.incremental.expiry import Expires, moment_of_expiry
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document
from prefect_builders.throttling import pause_asked_by
from prefect_builders.workers.faults import headline, user_traceback

Documents = Document | list[Document]
"""An item's document. A flat map's item has a list of them."""

_BOOKKEEPING_FIELDS = tuple(marks.NOT_CONTENT)  # A tuple is quicker to go through than a set.
_EXPORT_METHODS = ("model_dump", "as_dict", "_asdict")


@dataclass(frozen=True, kw_only=True)
class Shape(ABC):
    """Turns the function's result for an item into the item's documents, or its failure record.

    A run and the template's `process_item` both use it, so they give the same documents.

    An item's *envelope* holds the fields that its document has whatever the function returns, such
    as the key. It is taken before the call, since the function may alter the item.
    """

    target: Store
    store_process_time: bool
    expires: Expires | None

    @abstractmethod
    def envelope(self, item: Any) -> Document:
        """Return the item's envelope. Its names may be dotted paths."""

    def plain_result(self, result: Any) -> Documents:
        """Return the function's result as plain values, which `documents` takes in its place."""
        return as_fields(result)

    def documents(self, result: Any, envelope: Document, seconds: float) -> Documents:
        """Put the function's result into its envelope. `seconds` is how long the call took."""
        return self._document(as_fields(result), envelope, seconds)

    def expiry(self, item: Any, documents: Documents) -> datetime | None:
        """Return when to build the item again, given the documents that were just made from it."""
        return moment_of_expiry(self.expires, item, documents)

    def failure_record(self, envelope: Document, error: str, traceback: str = "") -> Document:
        """Return the document that stands for an item which could not be built."""
        fields = {
            "state": "failed",
            "error": error,
            "_bt": datetime.now(UTC),
            marks.FIELD: {"error": error, "traceback": traceback},
        }
        return enclose(fields, envelope)

    def record_of_error(self, envelope: Document, error: BaseException, seconds: float) -> Document:
        """Return the failure record for an error that the function raised after so many seconds."""
        record = self.failure_record(envelope, headline(error), user_traceback(error))
        if pause := pause_asked_by(error):
            record[marks.FIELD]["retry_later"] = pause.seconds
        if self.store_process_time:
            record["_process_time"] = seconds
        return record

    def _document(self, fields: Document, envelope: Document, seconds: float) -> Document:
        """Return one finished document. `fields` must be a copy, as it is altered."""
        if self.target.takes_bare_results:
            envelope = dict(envelope)
            envelope.pop(self.target.last_updated_field, None)
        else:
            fields.setdefault("state", "successful")
        document = enclose(fields, envelope)
        document["_bt"] = datetime.now(UTC)
        if self.store_process_time:
            document["_process_time"] = seconds
        return document


def is_failure_record(processed: Any) -> bool:
    """Say whether a value that `process_item` returned was made by `Shape.failure_record`."""
    return isinstance(processed, dict) and "error" in processed.get(marks.FIELD, ())


def raise_if_put_off(processed: Any) -> None:
    """Raise the function's `RetryLater` again, if `process_item` returned the record of one."""
    if isinstance(processed, dict) and "retry_later" in processed.get(marks.FIELD, ()):
        raise RetryLater(processed[marks.FIELD]["retry_later"])


def as_fields(result: Any) -> Document:
    """Copy the function's result, without the fields that belong to one stored document."""
    fields = result.copy() if type(result) is dict else dict(_as_mapping(result))
    for name in _BOOKKEEPING_FIELDS:
        if name in fields:
            del fields[name]
    return fields


def _as_mapping(result: Any) -> Mapping[str, Any]:
    """Return the fields of a mapping, a model, a named tuple or a dataclass."""
    if isinstance(result, Mapping):
        return result
    for name in _EXPORT_METHODS:
        if export := getattr(result, name, None):
            exported: Mapping[str, Any] = export()
            return exported
    if hasattr(result, "__dataclass_fields__"):
        return {name: getattr(result, name) for name in result.__dataclass_fields__}
    what = "None" if result is None else f"a {type(result).__name__}"
    raise TypeError(f"the function must return a dict of fields, and it returned {what}")


def enclose(fields: Document, envelope: Document) -> Document:
    """Return the fields with the envelope's values set over them. Neither is altered."""
    for path in envelope:
        if "." in path:
            return _enclose_at_paths(fields, envelope)
    # The envelope's names come first in the document, and its values win.
    return {**envelope, **fields, **envelope}


def _enclose_at_paths(fields: Document, envelope: Document) -> Document:
    """Do what `enclose` does, for an envelope that has dotted paths."""
    document = dict(fields)
    for path, value in envelope.items():
        *parents, name = path.split(".")
        inner = document
        for parent in parents:
            existing = inner.get(parent)
            inner[parent] = dict(existing) if isinstance(existing, dict) else {}
            inner = inner[parent]
        inner[name] = value
    return document
