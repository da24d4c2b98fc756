"""Conditional edits of single fields on MongoDB."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from pymongo import UpdateMany, UpdateOne
from pymongo.errors import AutoReconnect, BulkWriteError

from prefect_builders.stores.documents.field_edits import EditOutcome, FieldEdit
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.writer import Writer, document_errors, reason_of


def edit_fields(writer: Writer, edits: Sequence[FieldEdit]) -> EditOutcome:
    """Make the edits in one batch. The server tests and writes each document in one step."""
    if not writer.connection.is_router:
        # An `_id` matches one document anyway, and `UpdateMany` spares the server its records of
        # a retryable write, which are a third of its work. If the batch is cut off, sending it
        # again does no harm: an edit that was made no longer finds its document as it was seen.
        with suppress(AutoReconnect, BulkWriteError):
            return _send(writer, edits, UpdateMany)
    return _send(writer, edits, UpdateOne)


def _send(
    writer: Writer, edits: Sequence[FieldEdit], request: type[UpdateOne | UpdateMany]
) -> EditOutcome:
    exact = writer.indexes.exact
    requests = []
    for edit in edits:
        # An `_id` with text in it has no index but under the collection's own collation.
        is_collated = exact is not None and isinstance(edit.seen["_id"], str | dict)
        condition = _condition(edit, is_collated)
        collation = None if is_collated else exact
        requests.append(request(condition, _operators(edit), collation=collation))
    try:
        result = writer.collection.bulk_write(requests, ordered=False)
    except BulkWriteError as failure:
        refused = {error["index"]: reason_of(error) for error in document_errors(failure)}
        return EditOutcome(failure.details["nMatched"], refused)
    return EditOutcome(result.matched_count, {})


def _condition(edit: FieldEdit, is_collated: bool) -> Document:
    """Return a filter for the document as it was seen.

    A plain filter would also match a list that holds the value, and a missing field for null. An
    expression compares whole values, and `$literal` keeps them from being read as operators.
    """
    condition: Document = {"_id": {"$eq": edit.seen["_id"]}}
    comparisons: list[Document] = []
    for name in edit.compared:
        if name == "_id":
            continue
        if name not in edit.seen:
            condition[name] = {"$exists": False}
        elif type(edit.seen[name]) is not str:
            comparisons.append({"$eq": [f"${name}", {"$literal": edit.seen[name]}]})
        else:  # Text is the usual case, and is quicker to compare without an expression.
            condition[name] = {"$eq": edit.seen[name], "$not": {"$type": "array"}}
            if is_collated:
                comparisons.append(_has_same_bytes(name, edit.seen[name]))
    if comparisons:
        condition["$expr"] = {"$and": comparisons}
    return condition


def _has_same_bytes(name: str, text: str) -> Document:
    """Return an expression that tells "Tea" from "tea", whatever the collation."""
    present = {"$convert": {"input": f"${name}", "to": "string", "onError": "", "onNull": ""}}
    starts_alike = {"$eq": [{"$indexOfBytes": [present, {"$literal": text}]}, 0]}
    is_as_long = {"$eq": [{"$strLenBytes": present}, len(text.encode())]}
    return {"$and": [starts_alike, is_as_long]}


def _operators(edit: FieldEdit) -> Document:
    operators: Document = {}
    if edit.values:
        operators["$set"] = edit.values
    if edit.removed:
        operators["$unset"] = dict.fromkeys(edit.removed, "")
    return operators
