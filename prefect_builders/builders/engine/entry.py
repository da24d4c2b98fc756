"""Choosing the kind of run, and driving one without Prefect."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from typing import Any

from prefect_builders.builders import habits
from prefect_builders.builders.checks import check
from prefect_builders.builders.engine.hand_written_run import HandWrittenRun
from prefect_builders.builders.engine.run import Run, Setting
from prefect_builders.builders.engine.template_run import TemplateRun
from prefect_builders.builders.options import Options
from prefect_builders.builders.report import Report
from prefect_builders.builders.templates.template import Template


def keeps_books(builder: Any) -> bool:
    """Whether it is a template that leaves the choice of items to us."""
    own_items = habits.overrides(builder, "get_items")
    extends_ours = "get_items" in habits.mentioned(builder, "get_items")
    return isinstance(builder, Template) and (extends_ours or not own_items)


def start(builder: Any, options: Options, setting: Setting) -> Run:
    check(builder)
    kind = TemplateRun if keeps_books(builder) else HandWrittenRun
    return kind(builder, options, setting)


def run_serially(builder: Any, options: Options, log_level: int | None = None) -> Report:
    with ExitStack() as stack:
        run = stack.enter_context(start(builder, options, Setting(serial=True)))
        if log_level is not None:
            stack.callback(builder.logger.setLevel, builder.logger.level)
            stack.callback(builder.logger.removeHandler, handler := logging.StreamHandler())
            builder.logger.setLevel(log_level)
            builder.logger.addHandler(handler)
        run.connect()
        run.prechunk()
        while chunk := run.next_chunk():
            run.record(chunk, chunk.attempt(lambda write: write()))
        return run.finalize()
