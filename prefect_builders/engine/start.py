"""Choosing the kind of run, and driving one without Prefect."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.modes import is_incremental
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import caught_up
from prefect_builders.engine.protocol import is_staged
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.engine.validation import check


def start(builder: Any, options: Options, setting: Setting) -> Run:
    kind = TemplateRun if is_incremental(builder) else HandWrittenRun
    return kind(builder, options, setting)


def in_stages(builder: Any, options: Options, run: Callable[[Any, Options], Report]) -> Report:
    """Run a builder, which may be made of several that run one after another."""

    def run_stage(stage: Any, its_options: Options) -> Report:
        return caught_up(run(stage, its_options), its_options, partial(run, stage))

    check(builder)
    if is_staged(builder):
        report: Report = builder.run_stages(options, run_stage)
        return report
    return run_stage(builder, options)


def run_serially(builder: Any, options: Options, log_level: int | None = None) -> Report:
    return in_stages(builder, options, partial(_run_stage, log_level=log_level))


def _run_stage(builder: Any, options: Options, log_level: int | None) -> Report:
    with ExitStack() as stack:
        run = stack.enter_context(start(builder, options, Setting(serial=True)))
        if log_level is not None:
            stack.callback(builder.logger.setLevel, builder.logger.level)
            stack.callback(builder.logger.removeHandler, handler := logging.StreamHandler())
            builder.logger.setLevel(log_level)
            builder.logger.addHandler(handler)
        run.connect()
        run.prechunk()
        while spec := run.next_chunk():
            run.record(spec, run_chunk(run.loaded, spec, raising=True))
        return run.finalize()
