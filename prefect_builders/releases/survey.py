"""The builders that a command is about, and what their targets know of them. Nothing is written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefect_builders.engine.checks import stores_of_checks
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.stages import templates_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases.notes import has_same_code
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.stores import Store

RunBuilders = Callable[[Mapping[str, Any], Options], Report]
"""Runs the builders that it is given, in place of those with the same names, and no others."""


@dataclass(frozen=True)
class Selection:
    """A builder or a pipeline that is to be released.

    Attributes
    ----------
    builders : mapping
        The builders by their names, in the order of a run.
    """

    name: str
    builders: Mapping[str, UserBuilder]
    run: RunBuilders


@dataclass(frozen=True)
class SurveyedTemplate:
    """A template, or one phase of a map-reduce, compared with its record in the manifest.

    Attributes
    ----------
    before, now, has_new_fingerprint, needs_release
        As in `Records`, where `now` is called `manifest`.
    others : list of Manifest
        The records of the target's other builders, but for those that this one takes over.
    """

    definition: TemplateDefinition
    before: Manifest
    now: Manifest
    has_new_fingerprint: bool
    needs_release: bool
    others: list[Manifest]

    @property
    def has_new_code(self) -> bool:
        return not has_same_code(self.before, self.now)

    @property
    def has_changed(self) -> bool:
        """Whether its code, its sources, its queries or its undeclared inputs have changed."""
        is_rescoped = self.before.scope_digest != self.now.scope_digest
        return self.has_new_fingerprint or self.has_new_code or is_rescoped


class Member:
    """One builder of a selection."""

    def __init__(self, name: str, builder: UserBuilder, options: Options) -> None:
        self.name = name
        self.builder = builder
        self.definition = define(builder)
        self._options = options

    @property
    def target(self) -> Store:
        return self.definition.targets[0]

    @cached_property
    def phases(self) -> list[SurveyedTemplate]:
        """The builder's phases as they are at first use. Finding them takes its fingerprint."""
        phases = []
        for template, _ in templates_of(self.definition, self._options):
            with Records(template, take_over=self._options.take_over) as records:
                own = records.target.owners
                others = [each for each in records.ownership.manifests if each.owner not in own]
                phase = SurveyedTemplate(
                    definition=template,
                    before=records.before,
                    now=records.manifest,
                    has_new_fingerprint=records.has_new_fingerprint,
                    needs_release=records.needs_release,
                    others=others,
                )
            phases.append(phase)
        return phases

    def reads_any(self, identities: set[str]) -> bool:
        """Return whether the builder, or one of its checks, reads a store with such an identity."""
        stores = self.definition.find_inputs() + stores_of_checks(self.definition.checks)
        return any(store.identity in identities for store in stores)


@dataclass(frozen=True)
class Survey:
    """A selection's builders, and their targets by identity, both in the order of a run."""

    members: list[Member]
    targets: dict[str, ReleasedTarget]
    cleanup: ExitStack

    def writers_of(self, target: ReleasedTarget) -> list[Member]:
        return [each for each in self.members if each.target.identity == target.store.identity]

    def staged(self) -> dict[str, ReleasedTarget]:
        """Return the targets that have a staged generation."""
        return {identity: each for identity, each in self.targets.items() if each.record.staged}

    def refuse_other_writers(self, target: ReleasedTarget) -> None:
        """Raise if a builder outside the selection has documents in the target."""
        phases = [member.phases[-1] for member in self.writers_of(target)]
        outsiders = {record.owner: record for record in phases[0].others}
        for phase in phases[1:]:
            known = {record.owner for record in phase.others}
            outsiders = {owner: outsiders[owner] for owner in outsiders.keys() & known}
        for owner, record in outsiders.items():
            if target.store.query_one(marks.owned_by(owner), [marks.TAG]):
                raise ConfigurationError(
                    f"{target.store.name} is shared with {record.label}, whose writes a swap would "
                    "lose. List all its builders in one file, and use `run --stage` and `publish`."
                )


def refuse_hand_written(selection: Selection) -> None:
    """Raise `ConfigurationError` if one of the builders finds its own items."""
    for name, builder in selection.builders.items():
        if not define(builder).is_incremental:
            raise ConfigurationError(
                f"{name} finds its own items, so it cannot be part of a release. Choose only "
                "templates and map-reduces, with --select, or run without staging."
            )


@contextmanager
def surveyed(selection: Selection, options: Options) -> Iterator[Survey]:
    """Connect the selection's targets for the block, and read the records of their releases."""
    refuse_hand_written(selection)
    members = [Member(name, builder, options) for name, builder in selection.builders.items()]
    with ExitStack() as cleanup:
        targets = {}
        for member in members:
            for store in member.definition.stores:
                cleanup.callback(store.close)
            member.target.connect_without_creating()
            targets[member.target.identity] = ReleasedTarget(member.target)
        yield Survey(members, targets, cleanup)
