"""Starting a plan's chunks as flow runs, and seeing them to their end.

What a chunk did is in the ledger. Its flow run's state says only whether to wait or to start again.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from httpx import HTTPError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_run_logger
from prefect.states import Cancelled as CancelledState
from prefect.states import Cancelling, Crashed, Scheduled

from prefect_builders.engine.steps.plan import StoredPlan
from prefect_builders.errors import Cancelled, ConfigurationError
from prefect_builders.flows import server
from prefect_builders.flows.chunk_flow import process_item
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.pages import grouper
from prefect_builders.tasks.policy import as_task
from prefect_builders.workers.stopper import Stopper

POLL_SECONDS = 2.0
"""The pause for each request about states, so that a run makes at most 30 of them in a minute."""
IDLE_SECONDS = 30.0
"""If no worker takes a chunk for this long, the pool has no free slot. Workers ask every 10 s."""
STARTING_SECONDS = 15 * 60.0
"""A run that is Pending has no heartbeat yet, so nothing else would notice that it is lost."""
RUNS_IN_A_REQUEST = 100


@dataclass(frozen=True)
class PoolAccess:
    """What the builders of one run share: the slots in flight, and the run's own machine."""

    deployment: str
    parent: FlowRun
    slots: threading.Semaphore
    own_machine: threading.Lock
    polling: set[ChunkRuns] = field(default_factory=set)
    """The chunks of each builder that is being built now."""


@dataclass
class _ChunkRun:
    """One chunk's flow run: its last known state, and since when it has had that state."""

    chunk: int
    state: State[Any] = field(default_factory=Scheduled)
    since: float = field(default_factory=time.monotonic)


class ChunkRuns:
    """Starts one builder's chunks as flow runs in the pool, and waits until all have ended.

    The parent run holds a slot of the pool, which may be the only one. So when none of its chunks
    has run for a while, it takes them back one by one, and builds them itself.
    """

    def __init__(
        self, pool: PoolAccess, builder: UserBuilder, plan: StoredPlan, arguments: Mapping[str, Any]
    ) -> None:
        self._pool = pool
        self._builder = builder
        self._plan = plan
        self._arguments = arguments
        self._waiting = deque(range(1, plan.chunks + 1))
        self._jobs: dict[UUID, _ChunkRun] = {}
        self._local_build: Future[Any] | None = None
        self._losses = Counter[int]()
        self._no_slot_after = math.inf
        self._stopper = Stopper()
        self._submission_key = uuid4()

    def cancel(self) -> None:
        self._stopper.stop()

    def build_all(self) -> None:
        """Return once every chunk has ended. On an error, cancel those that are in flight."""
        self._pool.polling.add(self)
        try:
            while self._has_work():
                with suppress(HTTPError):  # the chunks go on while the server is away
                    self._poll()
                if self._stopper.stopped:
                    raise Cancelled("the run was cancelled")
                if self._has_work():
                    self._pause()
        except BaseException:
            self._stopper.stop()
            server.save("the cancellation of its chunks", self._cancel_jobs)
            raise
        finally:
            self._pool.polling.discard(self)

    def _has_work(self) -> bool:
        return bool(self._waiting or self._jobs or self._local_build)

    def _pause(self) -> None:
        """Wait for this builder's next turn, as those that run side by side share the requests."""
        requests = math.ceil((len(self._jobs) + 1) / RUNS_IN_A_REQUEST)
        for _ in range(requests * len(self._pool.polling)):
            if not self._stopper.stopped:
                time.sleep(POLL_SECONDS)

    def _poll(self) -> None:
        """Read the runs' states once, and act on them."""
        if self._local_build and self._local_build.done():
            self._local_build = None
        states = self._read_states()
        own = states.get(self._pool.parent.id)
        if own and (own.is_cancelling() or own.is_cancelled()):
            self.cancel()
            return
        self._follow_jobs(states)
        self._fill_slots()
        self._take_back_if_no_worker_is_free()

    def _fill_slots(self) -> None:
        """Start waiting chunks as flow runs, for as long as slots are free."""
        while self._waiting and self._pool.slots.acquire(blocking=False):
            try:
                self._submit(self._waiting[0])
            except BaseException:
                self._pool.slots.release()
                raise
            self._waiting.popleft()

    def _take_back_if_no_worker_is_free(self) -> None:
        """Build a chunk here, once every job has been waiting for a worker for `IDLE_SECONDS`."""
        if any(not job.state.is_scheduled() for job in self._jobs.values()):
            self._no_slot_after = math.inf
        elif self._jobs:
            self._no_slot_after = min(self._no_slot_after, time.monotonic() + IDLE_SECONDS)
        if self._jobs and not self._local_build and time.monotonic() > self._no_slot_after:
            self._take_back(next(iter(self._jobs)))

    def _label(self, chunk: int) -> str:
        return f"{chunk}/{self._plan.chunks}"

    def _submit(self, chunk: int) -> None:
        """Create the flow run for one chunk, and do not wait for it."""
        parent = self._pool.parent
        try:
            run: Any = run_deployment(
                self._pool.deployment,
                parameters={**self._arguments, "chunk": chunk},
                flow_run_name=f"{self._arguments['builder']} {chunk} of {self._plan.chunks}",
                work_queue_name=parent.work_queue_name,
                job_variables=parent.job_variables,
                timeout=0,
                # A request whose answer is lost is repeated, and must not start the chunk twice.
                idempotency_key=f"{self._submission_key} {chunk} {self._losses[chunk]}",
            )
        except ObjectNotFound:
            raise ConfigurationError(
                f"the deployment {self._pool.deployment} has gone. Deploy again."
            ) from None
        self._jobs[run.id] = _ChunkRun(chunk)

    def _read_states(self) -> dict[UUID, State[Any] | None]:
        """Return the states of the parent run and of its chunks in flight."""
        states: dict[UUID, State[Any] | None] = {}
        for ids in grouper([self._pool.parent.id, *self._jobs], RUNS_IN_A_REQUEST):
            wanted = FlowRunFilter(id=FlowRunFilterId(any_=ids))
            for run in server.run_client().read_flow_runs(flow_run_filter=wanted):
                states[run.id] = run.state
        return states

    def _follow_jobs(self, states: Mapping[UUID, State[Any] | None]) -> None:
        """Record each job's new state, and deal with the jobs that have ended or are lost."""
        for run_id, job in list(self._jobs.items()):
            state = states.get(run_id) or Crashed(message="Its flow run was deleted.")
            if state.type != job.state.type:
                job.state = state
                job.since = time.monotonic()
            if state.is_pending() and time.monotonic() - job.since > STARTING_SECONDS:
                state = Crashed(message=f"It did not start in {STARTING_SECONDS / 60:g} minutes.")
                server.run_client().set_flow_run_state(run_id, state)
            if state.is_final():
                self._ended(self._forget(run_id), state)

    def _forget(self, run_id: UUID) -> int:
        """Free a job's slot, and return its chunk's number."""
        self._pool.slots.release()
        return self._jobs.pop(run_id).chunk

    def _ended(self, chunk: int, state: State[Any]) -> None:
        """Queue a chunk again if its run crashed and it has retries left."""
        self._no_slot_after = math.inf
        if state.is_crashed():
            self._losses[chunk] += 1
        again = state.is_crashed() and self._losses[chunk] <= self._plan.options.retries
        if again:
            self._waiting.appendleft(chunk)
        if not state.is_completed():
            words = "was lost, and is started again" if again else f"ended {state.name}"
            get_run_logger().warning("Chunk %s %s: %s", self._label(chunk), words, state.message)

    def _take_back(self, run_id: UUID) -> None:
        """Cancel a run that no worker has started, and build its chunk on this machine."""
        message = "No worker was free, so the parent run builds this chunk."
        server.run_client().set_flow_run_state(
            run_id, CancelledState(name="Skipped", message=message)
        )
        chunk = self._forget(run_id)

        def build_here() -> None:
            with self._pool.own_machine:
                process_item(self._builder, self._plan.run, chunk, self._stopper)

        name = f"process_item {self._label(chunk)}"
        task = as_task(build_here, self._plan.options, name="process_item", task_run_name=name)
        self._local_build = server.in_background(task)

    def _cancel_jobs(self, client: SyncPrefectClient) -> None:
        """Cancel the jobs that have not started, and ask the others to stop."""
        message = "The run that it belongs to was stopped."
        for run_id, job in list(self._jobs.items()):
            self._forget(run_id)
            ending = CancelledState if job.state.is_scheduled() else Cancelling
            with suppress(ObjectNotFound):
                client.set_flow_run_state(run_id, ending(message=message))
