"""Choosing the kind of run for a builder, and driving one in the calling thread.

`builder.run()` calls `run_serially`. `local.py` has the same loop with threads and retries.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from prefect_builders.engine.definition import MapReduceDefinition, require_template
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import caught_up
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.stages import RunStage, run_phases
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.incremental.definition import Definition
from prefect_builders.workers.tuning import collecting_rarely


def start(stage: Definition, options: Options, setting: Setting) -> Run:
    """Return a new run of one stage of a builder."""
    if stage.is_incremental:
        return TemplateRun(require_template(stage), options, setting)
    return HandWrittenRun(stage, options, setting)


def in_stages(definition: Definition, options: Options, run: RunStage) -> Report:
    """Call `run` for each stage of a builder, and again for a stage whose run was disturbed."""

    def run_stage(stage: Definition, stage_options: Options) -> Report:
        first_pass = run(stage, stage_options)
        return caught_up(first_pass, stage_options, partial(run, stage))

    if isinstance(definition, MapReduceDefinition):
        return run_phases(definition, options, run_stage)
    return run_stage(definition, options)


def run_serially(builder: object, options: Options, log_level: int | None = None) -> Report:
    """Run a builder one chunk after another. An error that ends a chunk is raised."""
    definition = define(builder)
    with _printing_logs(definition.logger, log_level), collecting_rarely():
        return in_stages(definition, options, _run_stage)


def _run_stage(stage: Definition, options: Options) -> Report:
    with start(stage, options, Setting(serial=True)) as run:
        run.connect()
        run.prechunk()
        while spec := run.next_chunk():
            outcome = run_chunk(run.loaded, spec, raising=True)
            run.record(spec, outcome)
        return run.finalize()


@contextmanager
def _printing_logs(logger: logging.Logger, level: int | None) -> Iterator[None]:
    """Print the logger's records of this level and above during the block. None prints none."""
    if level is None:
        yield
        return
    level_before = logger.level
    handler = logging.StreamHandler()
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level_before)
