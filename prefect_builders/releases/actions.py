"""The steps of a release by name, for the command and the form."""

from __future__ import annotations

from typing import Literal

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.releases.publishing import publish
from prefect_builders.releases.rollback import discard_staged, roll_back
from prefect_builders.releases.staging import stage
from prefect_builders.releases.survey import Selection

Action = Literal["stage", "publish", "rollback", "discard"]


def carry_out(action: Action, selection: Selection, options: Options) -> Report:
    """Take one step of a release. Only those that build have a use for the options."""
    if action == "stage":
        return stage(selection, options)
    if action == "publish":
        return publish(selection, options)
    if action == "rollback":
        return roll_back(selection)
    return discard_staged(selection)
