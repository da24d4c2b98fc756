"""Choosing the kind of run, and driving one without Prefect."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from prefect_builders.builders.base import Builder
from prefect_builders.builders.checks import check
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.template.run import TemplateRun


class Staged(Builder):
    """A builder that is several templates in a row."""

    @abstractmethod
    def run_stages(self, options: Options, run: Callable[[Any, Options], Report]) -> Report:
        """Call `run` for each stage, and report on the whole."""


def keeps_books(builder: Any) -> bool:
    """Whether it leaves the choice of items to us, and so has `plan` and `failures`."""
    if isinstance(builder, Staged):
        return True
    if not isinstance(builder, Template):
        return False
    extends_ours = "get_items" in attribute_use.mentioned(builder, "get_items")
    steers_ours = attribute_use.changed(builder, "get_items") & {"query", "projection"}
    return not attribute_use.overrides(builder, "get_items") or (extends_ours and not steers_ours)


def start(builder: Any, options: Options, setting: Setting) -> Run:
    kind = TemplateRun if keeps_books(builder) else HandWrittenRun
    return kind(builder, options, setting)


def in_stages(builder: Any, options: Options, run: Callable[[Any, Options], Report]) -> Report:
    """Run a builder, which may be made of several that run one after another."""
    check(builder)
    if isinstance(builder, Staged):
        return builder.run_stages(options, run)
    return run(builder, options)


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
        while chunk := run.next_chunk():
            run.record(chunk, chunk.attempt(lambda write: write()))
        return run.finalize()
