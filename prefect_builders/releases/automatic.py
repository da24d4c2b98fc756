"""`staged=True`: a run that stages and publishes by itself whenever the fingerprint has changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import joined
from prefect_builders.engine.report import Report
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases import swapping
from prefect_builders.releases.publishing import publish
from prefect_builders.releases.staging import stage
from prefect_builders.releases.survey import Selection, surveyed
from prefect_builders.releases.twins import is_twin

RunBuilder = Callable[[UserBuilder, Options], Report]


def selection_of(builder: UserBuilder, run: RunBuilder) -> Selection:
    """Return the selection that has only this builder."""
    name = define(builder).name

    def run_the_one(builders: Mapping[str, UserBuilder], options: Options) -> Report:
        return run(builders[name], options)

    return Selection(name, {name: builder}, run_the_one)


def run_or_release(builder: UserBuilder, options: Options, run: RunBuilder) -> Report:
    """Run a builder in place or, if it asks for that, stage and publish its new version."""
    if not define(builder).staged or is_twin(builder):
        return run(builder, options)
    selection = selection_of(builder, run)
    with surveyed(selection, options) as survey:
        swapping.resume(list(survey.targets.values()))  # An earlier run may have been killed.
        [member] = survey.members
        needs_release = any(phase.needs_release for phase in member.phases)
    if not needs_release:
        return run(builder, options)
    staged = stage(selection, options)
    if not staged.ok or options.limit or options.query:
        return staged
    return joined(staged, publish(selection, replace(options, full=False)))
