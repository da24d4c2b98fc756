"""One item through a template's `process_item`."""

from __future__ import annotations

from typing import Any

from prefect_builders.engine.protocol import TemplateBuilder
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import RetryLater
from prefect_builders.incremental import marks
from prefect_builders.incremental.expiry import note_expiry
from prefect_builders.incremental.lookups.answers import current_stamp
from prefect_builders.stores.documents.values import Document


def process(builder: TemplateBuilder, stamp: Document, item: Any) -> Any:
    """What `call_process_item` gives. The stamp is told when that expires."""
    processed = call_process_item(builder, stamp, item)
    stamp_expiry(builder, stamp, item, processed)
    return processed


def stamp_expiry(builder: TemplateBuilder, stamp: Document, item: Any, processed: Any) -> None:
    if builder.expires is None or processed is None:
        return
    if not (isinstance(processed, dict) and "error" in processed.get(marks.FIELD, ())):
        note_expiry(stamp, builder.build_expiry(item, processed))


def call_process_item(builder: TemplateBuilder, stamp: Document, item: Any) -> Any:
    """The item's documents, or its failure record. Raises the function's `RetryLater`."""
    if type(stamp) is dict:  # so it has no answers of look-ups to pass on
        processed = builder.process_item(item)
    else:
        processing = current_stamp.set(stamp)
        try:
            processed = builder.process_item(item)
        finally:
            current_stamp.reset(processing)
    if isinstance(processed, dict) and "retry_later" in processed.get(marks.FIELD, ()):
        raise RetryLater(processed[marks.FIELD]["retry_later"])
    return processed


def result_of(writer: ResultWriter, position: int, stamp: Document, processed: Any) -> ItemResult:
    """What `process` gave, ready to be stored. Raises `InvalidDocument`."""
    if isinstance(processed, dict) and "error" in processed.get(marks.FIELD, ()):
        mark = processed[marks.FIELD]
        failure = ItemFailure(mark["error"], mark["traceback"], True, processed)
        return writer.failed(position, stamp, failure)
    return writer.built(position, stamp, processed)
