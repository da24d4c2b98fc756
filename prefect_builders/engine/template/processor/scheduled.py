"""The processor for calls that are batched, async, concurrent or rate-limited.

It adds a request for each item to a `Backlog`, which forms the batches. A `Caller` makes the calls
as the run's `Limits` allow. Those three are in the package `calls`.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice

import cloudpickle

from prefect_builders.calls.backlog import Backlog, CallResult, Request
from prefect_builders.calls.caller import Caller
from prefect_builders.calls.function import Input
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.limits import Limits
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.processor.processor import Processor
from prefect_builders.engine.template.processor.route import Route, Task
from prefect_builders.engine.template.reader import PlacedItem


class ScheduledProcessor(Processor):
    """Turns tasks into requests for a `Caller`, and its answers into results.

    While `must_wait` returns True, no call begins. The processor then comes to rest as soon as
    the calls in flight have ended.
    """

    write_seconds = 0.25  # A result that dies with its worker is paid for twice.

    def __init__(
        self,
        route: Route,
        limits: Limits,
        in_flight: InFlight,
        must_wait: Callable[[], bool],
        logger: logging.Logger,
    ) -> None:
        super().__init__()
        self._route = route
        self._limits = limits
        self._in_flight = in_flight
        self._must_wait = must_wait
        self._logger = logger
        self._items_per_read = route.function.batch_size or 1
        self._requested: dict[int, Task] = {}
        self._ready = deque[ItemResult]()

    def process(self, items: Iterator[PlacedItem]) -> Generator[ItemResult | None]:
        function = self._route.function
        backlog = Backlog(function.batch_size, self._limits, self._logger)
        supply = partial(self._supply, items, backlog)
        caller = Caller(function, backlog, self._limits, self._in_flight)
        while not (caller.is_finished or self.has_given_up):
            self.is_at_rest = False
            try:
                for answers in caller.answers(supply, self._must_wait):
                    for answer in answers:
                        self._receive(answer)
                    while self._ready:
                        yield self._ready.popleft()
                    if self._is_stopped:
                        backlog.drop_new()
                    yield None
            finally:
                self.is_at_rest = True
            self.has_given_up = backlog.has_given_up
            yield None

    def _supply(self, items: Iterator[PlacedItem], backlog: Backlog) -> None:
        """Read the next few items, and add the requests that they need to the backlog."""
        count = 0
        for task in map(self._route.start, islice(items, self._items_per_read)):
            count += 1
            if not isinstance(task, Task):
                self._ready.append(task)
                continue
            try:
                self._accept(task, backlog)
            except Exception as error:  # noqa: BLE001
                self._ready.append(self._route.fail(task, ItemFailure.of(error)))
        backlog.complete = count < self._items_per_read

    def _accept(self, task: Task, backlog: Backlog) -> None:
        """Add the task's request to the backlog, and keep the task until it is answered."""
        backlog.add(self._request(task, Input(task.item, task.answers)))
        self._requested[task.position] = task

    def _request(self, task: Task, given: Input) -> Request:
        """Return the request for a task. The task lets go of the input, as it may wait long."""
        request = Request(task.position, cloudpickle.dumps(given))
        task.answers = {}
        if not callable(self._route.shape.expires):
            task.item = None
        return request

    def _receive(self, answer: CallResult) -> None:
        """Turn the answer to a request into its item's result."""
        task = self._requested.pop(answer.position)
        self._ready.append(self._route.finish(task, answer.result, answer.seconds))
