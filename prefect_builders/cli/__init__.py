"""The `prefect-builders` command. It imports Prefect only when a command needs it."""

from __future__ import annotations

import gc
import os
import signal
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from prefect_builders.cli.exit import FAILED, REFUSED, SIGNALLED, leave
from prefect_builders.cli.terminal import complain, discard
from prefect_builders.errors import BuildersError, ConfigurationError, StoreUnavailable
from prefect_builders.workers.tuning import tune_process

app = App(
    name="prefect-builders",
    help="Keep derived collections up to date, as Prefect flows.",
    version=lambda: version("prefect-builders"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
# Each command has its module and its help here, so that `--help` imports none of the modules.
_COMMANDS = {
    "run": ("run", "Build what is stale, as a Prefect flow."),
    "watch": ("watch", "Catch up, and then build each change as it happens."),
    "plan": ("plan", "Show what a run would do, and why. Nothing is written."),
    "diff": ("releases", "Compare the staged release with the live one."),
    "publish": ("releases", "Make the staged release live, if it passes its checks."),
    "rollback": ("releases", "Make the previous release live again."),
    "status": ("status", "Say whether each target is fresh. Exit with 1 unless all are."),
    "failures": ("failures", "List the failed keys, with their errors. Exit with 1 if any."),
    "explain": ("explain", "Say why one document is stale, or is not."),
    "verify": ("verify", "Compute the documents again. Exit with 1 if the target differs."),
    "prune": ("prune", "Remove what is kept of deleted documents and earlier versions."),
    "retire": ("retire", "Remove a builder's documents and all its records."),
    "serve": ("deploy", "Make deployments, and run them from this process."),
    "deploy": ("deploy", "Make deployments that a work pool runs."),
    "step": ("step", "Run one step of a build, as a job of any scheduler."),
    "airflow": ("airflow", "Print an Airflow DAG that runs the builders."),
    "graph": ("graph", "Draw a pipeline or a dataflow."),
    "nodes": ("nodes", "List the dataflow nodes."),
}
for _name, (_module, _help) in _COMMANDS.items():
    app.command(f"{__name__}.{_module}:{_name}", name=_name, help=_help)


def main() -> None:
    """Exit with 0 if all was built, 1 if something failed, and 2 for bad usage or configuration."""
    if os.environ.get("PREFECT_SERVER_ANALYTICS_ENABLED", "").lower() not in ("1", "true"):
        os.environ.setdefault("DO_NOT_TRACK", "1")
    tune_process()
    try:
        status = app(exit_on_error=False, print_error=False) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # from help or a user's print, which do not go through `terminal`
        discard(sys.stdout)
        status = SIGNALLED + signal.SIGPIPE
    except UnusedCliTokensError as error:
        status = complain(
            f"too many arguments: {' '.join(error.unused_tokens or ())}. Name a builder with "
            "--select, and put quotes around a value that has spaces.",
            REFUSED,
        )
    except (CycloptsError, ConfigurationError, StoreUnavailable) as error:
        status = complain(error, REFUSED)
    except BuildersError as error:
        status = complain(error, FAILED)
    gc.freeze()  # or the interpreter's last collection walks all of Prefect
    leave(status)
