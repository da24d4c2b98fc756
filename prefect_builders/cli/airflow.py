"""`prefect-builders airflow`: print a DAG file whose tasks call the steps."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any, Unpack
from urllib.parse import quote

from prefect_builders.cli import arguments, terminal
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options, check_number
from prefect_builders.engine.protocol import is_builder, is_map_reduce, name_of
from prefect_builders.engine.steps.plan import check_shareable
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import load, split_name
from prefect_builders.loading.runnables import Runnable, is_graph, runnable_of
from prefect_builders.stores import as_store
from prefect_builders.workers import explained

USUAL_CHUNKS = 8
MOST_CHUNKS = 1_024  # Airflow's `max_map_length`
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")
LONGEST_ID = 150

# Names reach the tasks through closures, because Airflow renders a task's arguments as templates.
_DAG = Template('''\
"""An Airflow DAG, printed by `prefect-builders airflow`. Each task calls one step of a build."""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone

from airflow.sdk import DAG, Asset, TaskGroup, task
from airflow.sdk.exceptions import AirflowFailException

COMMAND = $command
FOLDER = $folder
FILE = $file
OPTIONS = $options
RETRIES = $retries
CHUNK_TIMEOUT = timedelta(seconds=$timeout)
GRACE_SECONDS = 4  # Airflow kills a task 5 seconds after it has asked it to stop
REFUSED = 2


def step(name, builder, *flags):
    """Run a step. What it logs goes to the task's log, and what it prints is returned too."""
    command = [*COMMAND, "step", name, f"--select={builder}", *flags, "--", FILE]
    # In a group of its own, so that what a wrapper script starts can be stopped with it.
    process = subprocess.Popen(
        command, cwd=FOLDER, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    usual_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        printed, _ = process.communicate()
    except BaseException:  # the timeout has passed, or Airflow is stopping the task
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stop_group(process)
        raise
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    print(printed)
    if process.returncode == REFUSED:
        raise AirflowFailException(f"The step {name} was refused, so a retry would not help.")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return printed


def stop_group(process):
    """Ask every process in the step's group to end, and kill those that do not."""
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            process.poll()  # a process stays in its group until it is waited for
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        pass
    process.wait()


def build(group_id, builder, targets, phases=1):
    """One builder. With nothing to do it has no chunks, which Airflow counts as skipped."""

    @task(trigger_rule="none_failed")
    def prechunk(ti, after=None):
        flags = [f"--after={after}"] if after else OPTIONS
        plan = json.loads(step("prechunk", builder, "--json", *flags))
        ti.xcom_push("run", plan["run"])
        return list(range(1, plan["chunks"] + 1))

    @task(execution_timeout=CHUNK_TIMEOUT)
    def process(run, chunk):
        step("process", builder, f"--run={run}", f"--chunk={chunk}")

    @task(trigger_rule="none_failed", outlets=[Asset(target) for target in targets])
    def finalize(run):
        step("finalize", builder, f"--run={run}")

    with TaskGroup(group_id) as group:
        run, processed = None, []
        for _ in range(phases):
            chunks = processed >> prechunk(after=run)
            run = chunks["run"]
            processed = process.partial(run=run).expand(chunk=chunks)
        processed >> finalize(run)
    return group


with DAG(
    $name,
    schedule=$cron,
    start_date=datetime(2020, 1, 1, tzinfo=timezone.utc),  # its zone is the schedule's
    catchup=False,
    max_active_runs=1,
    default_args={"retries": RETRIES, "retry_delay": timedelta(seconds=30)},
):
    builds = {}
$builds''')


def airflow(
    file: arguments.File,
    /,
    *,
    name: str | None = None,
    cron: str | None = None,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    task_timeout: int = 6 * 3_600,
    command: str | None = None,
    **flags: Unpack[arguments.FlowFlags],
) -> None:
    """Print an Airflow 3 DAG file that runs the builders, with a mapped task for their chunks.

    Parameters
    ----------
    name
        The DAG's id. By default, the file's name.
    cron
        Run on a cron schedule in UTC, such as "0 3 * * *". By default it runs when triggered.
    task_timeout
        Seconds after which Airflow ends an attempt at a chunk. The next does what is left.
    command
        How Airflow's workers start prefect-builders, such as "docker run shop:1 prefect-builders".
        By default they use this installation, in this folder.
    """
    given: dict[str, Any] = {"chunks": USUAL_CHUNKS, **flags}
    options = Options(**given)
    check_number("chunks", options.chunks, least=1, most=MOST_CHUNKS)
    check_number("task_timeout", task_timeout, least=1)
    if name is not None and (".." in name or not re.fullmatch(r"[\w-][\w.-]{0,249}", name)):
        raise ConfigurationError(f"a DAG's name has letters, digits, - _ and ., unlike {name!r}.")
    if cron is not None:
        from prefect_builders.deployments.schedules import schedule_of

        schedule_of(DeploymentOptions(cron=cron))
    with terminal.output_to_stderr(True), explained():
        builds = list(_builds(runnable_of(load(file), select, upstream, downstream)))
    texts = {
        "command": _words(command) if command is not None else [str(Path(sys.argv[0]).absolute())],
        "folder": None if command else str(Path.cwd()),
        "file": file,
        "options": [f"--{option.replace('_', '-')}={value}" for option, value in given.items()],
        "retries": options.retries,
        "timeout": task_timeout,
        "name": name or _as_id(Path(split_name(file)[0]).stem),
        "cron": cron,
    }
    literals = {field: ascii(value) for field, value in texts.items()}
    terminal.write(_DAG.substitute(literals, builds="\n".join(f"    {each}" for each in builds)))


def _words(command: str) -> list[str]:
    try:
        if words := shlex.split(command):
            return words
    except ValueError as error:
        raise ConfigurationError(f"--command cannot be read: {error}.") from None
    raise ConfigurationError("--command is empty.")


def _as_id(name: str) -> str:
    return _NOT_IN_AN_ID.sub("_", name)[:LONGEST_ID]


def _builds(runnable: Runnable) -> Iterator[str]:
    """Yield the lines that make each builder's task group, and put the groups in order."""
    if is_builder(runnable):
        builders = {name_of(runnable): runnable}
        needs = {name_of(runnable): list[str]()}
    elif not is_graph(runnable):
        raise ConfigurationError(f"a DAG is made of builders, not a {type(runnable).__name__}.")
    else:
        builders = runnable.builders()
        graph = runnable.graph()
        if others := [name for name in graph.order() if name not in builders]:
            raise ConfigurationError(
                f"a DAG is made of builders, and {others[0]} is another kind of node. "
                "Choose the builders with --select."
            )
        needs = {name: list(graph.needs[name]) for name in graph.order()}
    ids: dict[str, str] = {}
    for name, earlier in needs.items():
        check_shareable(define(builder := builders[name]))
        id = _as_id(name)
        while id in ids.values():
            id += "_"
        ids[name] = id
        assets = [quote(as_store(target).name.replace(":", "/")) for target in builder.targets]
        phases = ", phases=2" if is_map_reduce(builder) else ""
        yield f"builds[{id!r}] = build({id!r}, {name!a}, {assets!r}{phases})"
        yield from (f"builds[{ids[before]!r}] >> builds[{id!r}]" for before in earlier)
