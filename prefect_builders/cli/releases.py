"""`prefect-builders diff`, `publish` and `rollback`, which need no Prefect server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.local import run_here, selection_here
from prefect_builders.cli.verify import change_in_words, difference_lines
from prefect_builders.engine.inspection.audit import Audit
from prefect_builders.engine.options import check_number
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Setting
from prefect_builders.incremental.plan import show_key
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import Runnable, runnable_of
from prefect_builders.releases import diff as comparing
from prefect_builders.releases.actions import Action
from prefect_builders.workers import explained

FIELDS_SHOWN = 30
_WORDS = {"differs": "changes", "missing": "is added", "extra": "is removed", "failed": "fails"}


def diff(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    samples: int = comparing.SAMPLES,
    as_json: arguments.AsJson = False,
) -> None:
    """Compare all the staged documents with the live ones. Nothing is written.

    Parameters
    ----------
    samples
        Show this many documents of each kind: changed, added, removed and failed.
    """
    check_number("samples", samples, least=0)
    with terminal.output_to_stderr(as_json), explained():
        runnable = runnable_of(load(file), select, upstream, downstream)
        diffs = comparing.diff(selection_here(runnable, Setting()), samples)
    if as_json:
        terminal.say_json(diffs)
    else:
        terminal.say("\n".join(line for each in diffs for line in _diff_lines(each)))


def _diff_lines(found: comparing.Diff) -> Iterator[str]:
    yield found.summary()
    for field in found.fields[:FIELDS_SHOWN]:
        example = f"key {show_key(field.key, 40)}, {change_in_words(field.example)}"
        yield f"  {field.path:<24}{field.documents:>10,}  as in {example}"
    if (more := len(found.fields) - FIELDS_SHOWN) > 0:
        yield f"  and {more:,} more fields, which --json lists"
    yield from difference_lines(Audit(found.target, differences=found.samples), _WORDS)


def publish(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    as_json: arguments.AsJson = False,
    verbose: Annotated[int, Parameter(alias="-v", count=True)] = 0,
    **flags: Unpack[arguments.PublishFlags],
) -> int:
    """Catch up on the edits since staging, run the checks, and make the staged release live.

    Parameters
    ----------
    verbose
        Show the logs, and with -vv the debugging logs too.
    """
    with terminal.output_to_stderr(as_json):
        loaded = load(file)
        runnable = runnable_of(loaded, select, upstream, downstream)
        report = _step("publish", loaded, runnable, dict(flags), verbose)
    _say(report, report.summary(), as_json)
    return 0 if report.ok else 1


def rollback(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    staged: bool = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Make the previous release live again, or undo a publish that was cut short.

    Parameters
    ----------
    staged
        Discard the staged release instead, and leave the live one as it is.
    """
    with terminal.output_to_stderr(as_json):
        loaded = load(file)
        runnable = runnable_of(loaded, select, upstream, downstream)
        report = _step("discard" if staged else "rollback", loaded, runnable, {}, verbose=0)
    _say(report, report.release, as_json)


def _step(
    action: Action, loaded: object, runnable: Runnable, options: dict[str, Any], verbose: int
) -> Report:
    report: Report = run_here(loaded, runnable, options, None, verbose, False, action)
    return report


def _say(report: Report, words: str, as_json: bool) -> None:
    if as_json:
        terminal.say_json(report)
    else:
        terminal.say(words)
