"""Driving a run on every core, with the flow's retries and without Prefect.

`run --local` calls `run_locally`. Each chunk in flight has a thread here, which supervises one
worker process.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial

from prefect_builders.engine import retries
from prefect_builders.engine.chunk import ChunkSpec, LoadedBuilder, Outcome
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.incremental.definition import Definition
from prefect_builders.workers import explained

DISPLAY_SECONDS = 0.2

Display = Callable[[str, int, int | None], None]
"""A progress callback. It takes the builder's name, the work done, and the total if known."""


def run_locally(
    builder: object, options: Options, setting: Setting | None = None, show: Display | None = None
) -> Report:
    """Run a builder as its flow would. A run that fails gives a report that is not `ok`.

    To stop it from another thread, `cancel` the runs that `setting.on_start` is given.
    """
    stage = partial(_run_stage, setting=setting or Setting(), show=show)
    with explained():
        return in_stages(define(builder), options, stage)


def _run_stage(
    stage: Definition, options: Options, setting: Setting, show: Display | None
) -> Report:
    with start(stage, options, setting) as run:
        run.connect()
        retries.retried(run.prechunk, options, retries.plan_may_heal, lambda: run.cancelled)
        run.logger.info("The plan for %s: %s.", run.name, run.outline())
        run_chunks(run, show)
        return run.finalize()


def run_chunks(run: Run, show: Display | None = None) -> None:
    """Build and record all the chunks of a planned run. Each one in flight has a thread."""
    in_flight: dict[Future[Outcome], ChunkSpec] = {}
    with _showing(run, show), ThreadPoolExecutor(run.window) as threads:
        try:
            while True:
                spec = run.next_chunk() if len(in_flight) < run.window else None
                if spec and spec.portable and run.loaded.portable:
                    future = threads.submit(copy_context().run, build_chunk, run.loaded, spec)
                    in_flight[future] = spec
                elif spec:
                    run.record(spec, build_chunk(run.loaded, spec))
                elif not in_flight:
                    return
                else:
                    for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                        run.record(in_flight.pop(future), future.result())
        except BaseException:
            run.cancel()  # Otherwise leaving the block would wait for every chunk.
            raise


def build_chunk(loaded: LoadedBuilder, spec: ChunkSpec) -> Outcome:
    """Call `run_chunk`, retrying the chunk and its writes, and return the last outcome."""

    def stopped() -> bool:
        return loaded.pool.closed

    def may_heal(error: BaseException) -> bool:
        return spec.idempotent and retries.write_may_heal(error)

    writer = partial(retries.retried, options=spec.options, may_heal=may_heal, stopped=stopped)
    waits = retries.pauses(spec.options, stopped)
    while True:
        outcome = run_chunk(loaded, spec, writer)
        if not (outcome.problem and outcome.retryable and next(waits, False)):
            return outcome
        spec = outcome.remaining or spec


@contextmanager
def _showing(run: Run, show: Display | None) -> Iterator[None]:
    """Pass the run's progress to `show` from a thread, and once more when the block has ended."""
    ended = threading.Event()

    def draw() -> None:
        done, total = run.progress()
        if show and total != 0:
            show(run.name, done, total)

    def keep_drawing() -> None:
        while show and not ended.wait(DISPLAY_SECONDS):
            draw()

    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    draw()
