"""The steps before and after the call of the function, which are the same for every item."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.shapes.shape import is_failure_record, raise_if_put_off
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.processor.encoder import Encoder
from prefect_builders.engine.template.reader import PlacedItem
from prefect_builders.incremental import marks
from prefect_builders.incremental.expiry import note_expiry
from prefect_builders.incremental.lookups.answers import answering, answers_of
from prefect_builders.skip import SKIP
from prefect_builders.stores.documents.values import Document


@dataclass(slots=True)
class Task:
    """An item that needs a result from the function.

    Attributes
    ----------
    position : int
        The item's place in its chunk.
    stamp : dict
        The part of the item's mark that says what was read.
    answers : dict
        Each look-up's answer, by its name.
    envelope : dict
        As `Shape.envelope` gave it before the call.
    """

    position: int
    stamp: Document
    item: Any
    answers: Document
    envelope: Document


class Route:
    """Turns an item into a task, and a task with its function's result into an `ItemResult`.

    Whatever goes wrong with an item on the way becomes that item's failure, and is not raised.

    Attributes
    ----------
    function : Function
        What to call between `start` and `finish`. If the builder has its own `process_item`, a
        call is all of that method, and it returns finished documents.
    """

    def __init__(self, definition: TemplateDefinition, encoder: Encoder) -> None:
        self.shape = definition.shape
        self.function = definition.function
        self._encoder = encoder
        self._builder = definition.builder
        self._has_own_process_item = "process_item" in definition.overrides
        if self._has_own_process_item:
            self.function = replace(self.function, call=self._process_item, is_async=False)

    def start(self, placed: PlacedItem) -> Task | ItemResult:
        """Return the item's task, or its result if it needs no call."""
        position, stamp, item, problem = placed
        if problem:
            return self._encoder.failed(position, stamp, ItemFailure(problem))
        try:
            if item is None:
                return self._encoder.built(position, dict(stamp), None)
            envelope = self.shape.envelope(item)
            if type(stamp) is dict:  # Only a subclass carries the answers of look-ups.
                return Task(position, stamp, item, {}, envelope)
            return Task(position, dict(stamp), item, answers_of(stamp), envelope)
        except Exception as error:  # noqa: BLE001
            return self._encoder.failed(position, stamp, ItemFailure.of(error))

    def finish(self, task: Task, returned: Any, seconds: float) -> ItemResult:
        """Return the task's result. `returned` is the call's value, or the error it raised."""
        if isinstance(returned, BaseException):
            return self._raised(task, returned, seconds)
        if self._has_own_process_item or returned is SKIP:
            if is_failure_record(returned):
                return self._recorded(task, returned, seconds)
            documents = returned
        else:
            try:
                documents = self.shape.documents(returned, task.envelope, seconds)
            except (Exception, SystemExit) as error:  # noqa: BLE001
                return self._raised(task, error, seconds)
        try:
            if self.shape.expires is not None and documents is not None:
                note_expiry(task.stamp, self.shape.expiry(task.item, documents))
            return self._encoder.built(task.position, task.stamp, documents, seconds)
        except Exception as error:  # noqa: BLE001
            return self.fail(task, ItemFailure.of(error), seconds)

    def fail(self, task: Task, failure: ItemFailure, seconds: float = 0.0) -> ItemResult:
        """Return the result of a task that has failed."""
        return self._encoder.failed(task.position, task.stamp, failure, seconds)

    def _raised(self, task: Task, error: BaseException, seconds: float) -> ItemResult:
        """Return the result of a task whose function raised this error."""
        record = self.shape.record_of_error(task.envelope, error, seconds)
        return self._recorded(task, record, seconds)

    def _recorded(self, task: Task, record: Document, seconds: float) -> ItemResult:
        """Return the result of a task that has this failure record."""
        mark = record[marks.FIELD]
        failure = ItemFailure(mark["error"], mark["traceback"], retryable=True, record=record)
        return self.fail(task, failure, seconds)

    def _process_item(self, item: Any, /, **answers: Any) -> Any:
        """Call the builder's own `process_item`, with the look-ups' answers ready for it."""
        with answering(answers):
            processed = self._builder.process_item(item)
        raise_if_put_off(processed)
        return processed
