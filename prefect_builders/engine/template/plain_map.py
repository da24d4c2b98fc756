"""The usual item of a map, from the call of its function to its encoded result, in few steps.

A light function takes less time than the methods that `process_item` calls around it. This gives
the same result without them. Whatever is unusual goes on by the general way.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

from prefect_builders.calls.event_loop import wait_for
from prefect_builders.engine.template.messages import ItemResult
from prefect_builders.engine.template.processing import process, result_of
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import RetryLater
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import usual_row
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.stores import as_store
from prefect_builders.stores.bulk import STORED_AS_IS
from prefect_builders.stores.documents.values import Document


class PlainMap:
    """`function` is what the builder's `build_plain_function` gave."""

    def __init__(self, function: Callable[..., Any], writer: ResultWriter) -> None:
        self._function, self._writer, self._builder = function, writer, writer.builder
        source, self._target = as_store(self._builder.sources[0]), writer.target.store
        self._source_key = source.key
        self._key, self._date = self._target.key, self._target.last_updated_field
        names = [source.key, source.last_updated_field, self._key, self._date]
        self._not_the_functions = frozenset([*names, *marks.NOT_CONTENT])

    def result(self, position: int, stamp: Document, item: Document) -> ItemResult:
        """What `result_of` gives after `process`, and it raises what they raise."""
        builder, writer = self._builder, self._writer
        key, revision = item.get(self._source_key), stamp["rev"]
        if type(key) not in STORED_AS_IS:
            return result_of(writer, position, stamp, process(builder, stamp, item))
        if type(revision) is datetime:
            document = {self._key: key, self._date: revision}
        else:
            document = builder.build_envelope(item)
        started = perf_counter()
        try:
            if type(stamp) is dict:
                fields = self._function(item)
            else:
                answers, stamp = answers_of(stamp), dict(stamp)  # which holds no answer for long
                fields = self._function(item, **answers)
            if type(fields) is not dict:
                fields = builder.build_fields(wait_for(fields))
        except RetryLater:
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001
            record = builder.build_raised(document, error, started)
            return result_of(writer, position, stamp, record)
        if self._not_the_functions.isdisjoint(fields):
            document |= fields
            document.setdefault("state", "successful")
            document["_bt"] = datetime.now(UTC)
            document["_process_time"] = perf_counter() - started
        else:
            document = builder.build_documents(fields, document, started)
        if row := usual_row(self._target, key, document, writer.mark | stamp):
            return writer.with_row(position, stamp, row)
        return writer.built(position, stamp, document)
