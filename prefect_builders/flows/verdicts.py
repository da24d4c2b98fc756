"""Working out whether a builder's targets are fresh, and posting that on their status pages.

A flow tells its `VerdictReporter` when a run starts, ends or raises. The reporter gets the verdict
from `engine/inspection`, and `status_page.py` shows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from httpx import HTTPError
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound

from prefect_builders.engine.inspection.status import (
    settles_status,
    status_from_report,
    status_now,
)
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.report import Report
from prefect_builders.errors import Cancelled, StoreUnavailable
from prefect_builders.flows import server, status_page
from prefect_builders.flows.markdown import block
from prefect_builders.flows.status_page import Notice
from prefect_builders.flows.summary import Inputs, counts_of, inputs_of, problems_of
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.workers import explain

STARTED = "a run has started, and has not ended"
STOPPED = "the last run was cancelled or stopped"
UNREACHABLE = "its stores could not be checked"
NOT_LOADED = "the last run could not load its file"


class VerdictReporter:
    """Keeps one builder's status pages true. Make it in the flow run that is to hold their cards.

    Parameters
    ----------
    builder : Builder
        As the code has it. A run with other parameters is judged by this one, as `status` is.
    label : str
        The builder's name on its pages.
    waiting_on : list of str
        The steps before it that are not fresh.

    Attributes
    ----------
    status : Status or None
        The last verdict. None if it is not known.
    """

    def __init__(self, builder: UserBuilder, label: str, waiting_on: Sequence[str] = ()) -> None:
        self._builder = builder
        self._label = label
        self._waiting_on = waiting_on
        self._run = server.this_run()
        self._began = utc_now()
        self.status: Status | None = None

    def run_started(self) -> None:
        """Post that a run has started. A run that is killed outright leaves this notice."""
        self._began = utc_now()
        self.not_known(STARTED)

    def run_ended(self, report: Report, inputs: Inputs) -> None:
        """Post the verdict. Plan again only if the run has not found out all that it needs."""
        details = [counts_of(report), *problems_of(report), *inputs_of(inputs)]
        if inputs.changed or not settles_status(self._builder, report, inputs.options):
            self.look(details)
        else:
            status = status_from_report(self._builder, report, self._began, self._waiting_on)
            self.post(status, details)

    def run_raised(self, error: BaseException) -> None:
        """Post the verdict after an error.

        It is left unknown after a cancellation or a lost store, so that the run ends without delay.
        """
        if not isinstance(error, Exception):  # a signal, which is also how a worker cancels
            self.not_known(STOPPED)
            return
        details = ["It ended with an error:", block(str(explain(error)))]
        if isinstance(error, Cancelled):
            self.not_known(STOPPED, details)
        elif isinstance(error, StoreUnavailable):
            self.not_known(UNREACHABLE, details)
        else:
            self.look(details)

    def look(self, details: Sequence[str] = ()) -> None:
        """Ask the stores, as the `status` command does. An error in that does not fail the run."""
        try:
            status = status_now(self._builder, self._waiting_on)
        except Exception as error:  # noqa: BLE001 - the page tells of it
            why = block(str(explain(error)))
            self.not_known(UNREACHABLE, details if why in details else [why, *details])
        else:
            self.post(status, details)

    def post(self, status: Status, details: Sequence[str] = ()) -> None:
        """Keep a status as the last verdict, and put it on the pages."""
        self.status = status
        self._post(Notice.of(status, details))

    def not_known(self, why: str, details: Sequence[str] = ()) -> None:
        """Put on the pages that the verdict is not known, and why."""
        self.status = None
        self._post(Notice.not_known(why, details))

    def _post(self, notice: Notice) -> None:
        status_page.post(self._label, self._builder.targets, notice, self._run)


def report_failure_to_load(run: FlowRun, error: BaseException) -> None:
    """Say on the pages of a run's deployment that its file could not be loaded."""
    notice = Notice.not_known(NOT_LOADED, [block(str(explain(error)))])
    # The error that matters is the one in the file, which the caller raises.
    with suppress(HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        status_page.post_for_deployment(client, notice, run)
