"""Running a builder's checks, and holding back the builders that read a target that failed one."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from prefect_builders.errors import ConfigurationError, HeldBack, StoreConfigurationError
from prefect_builders.incremental.definition import Check, Definition
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.manifest.check_results import (
    CheckRecord,
    CheckResult,
    check_records_for_reader,
    check_records_on,
    forget_check_records,
    save_check_record,
)
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched.store import EnrichedStore, whole_collection
from prefect_builders.workers.faults import headline, user_traceback

_BY_NAME = "name:"


def validate_checks(given: Any, targets: Sequence[Any]) -> None:
    if not (isinstance(given, list | tuple) and all(map(callable, given))):
        raise ConfigurationError(f"checks must be a list of functions, not {given!r}.")
    for check in given:
        if inspect.iscoroutinefunction(check) or inspect.isgeneratorfunction(check):
            raise ConfigurationError(f"the check {_name(check)} must be a plain function.")
    if given and not targets:
        raise ConfigurationError("checks are given the builder's targets, and it has none.")


def checks_of(builder: object) -> dict[str, Check]:
    """By name. A user's class may have other things in its `checks`, and so may maggma's."""
    given = getattr(builder, "checks", ()) if hasattr(builder, "build_takes_checks") else ()
    listed = list(filter(callable, given)) if isinstance(given, list | tuple) else []
    names = list(map(_name, listed))
    return {
        f"{name} {names[: at + 1].count(name)}" if names.count(name) > 1 else name: listed[at]
        for at, name in enumerate(names)
    }


def _name(check: Check) -> str:
    inner = getattr(check, "func", check)  # of a partial
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def owner_by_name(definition: Definition) -> str:
    """Return the id of a hand-written builder, which has none in the manifest."""
    sources = [store.identity for store in definition.sources if store.shared]
    return _BY_NAME + digest([definition.name, sources])


def failed_upstream(sources: Sequence[Store], targets: Sequence[Store] = ()) -> Iterator[str]:
    """Describe each check that one of the sources has failed, unless it is also a target."""
    for source in sources:
        for record in check_records_for_reader(source, targets):
            for check in record.failed:
                yield f"{source.name} failed the check {check.name} of {record.builder}"


def why_held(definition: Definition) -> list[str]:
    """List the reasons for which a run of the builder would be held back."""
    failed = failed_upstream(definition.sources, definition.targets)
    return [f"held back, because {why}" for why in failed]


def hold_back(name: str, sources: Sequence[Store], targets: Sequence[Store] = ()) -> None:
    """Raise `HeldBack` if one of the sources has failed a check."""
    failed = next(failed_upstream(sources, targets), "")
    if failed:
        raise HeldBack(
            f"{name} is held back, because {failed}. Run that builder until the check passes. If "
            "another has replaced it, run that one with --take-over. Nothing was changed."
        )


class Checks:
    """One builder's checks, with their record beside each of its targets."""

    def __init__(self, definition: Definition, owner: str) -> None:
        self.listed = definition.checks
        self._targets = [whole_collection(target) for target in definition.targets]
        self._blank = CheckRecord(owner, definition.name)
        for target in definition.targets:
            if isinstance(target, EnrichedStore):  # Its `owner` is unique only in its own records.
                self._blank = CheckRecord(target.claim.id, definition.name, fields=target.writes)

    def last(self) -> CheckRecord:
        """What is recorded. With no record, it has no results."""
        found = (record for target in self._targets[:1] for record in check_records_on(target))
        for record in found:
            if record.owner == self._blank.owner:
                return replace(record, checks=[check.as_reported() for check in record.checks])
        return self._blank

    def begin(self, will_write: bool) -> None:
        """Before the writes: a run that is killed must not leave them looking checked."""
        if not self.listed and self.last() is not self._blank:
            for target in self._targets:
                forget_check_records(target, [self._blank.owner])
        elif self.listed and will_write:
            self._save(replace(self._blank, checks=self.last().checks, unchecked=True))

    def run(self, stores: Sequence[Any], take_over: bool) -> tuple[CheckResult, ...]:
        """Call each check with the stores, and record the results."""
        results = tuple(_result(name, check, stores) for name, check in self.listed.items())
        if results:
            self._save(replace(self._blank, checks=results))
        for target in self._targets if results or take_over else ():
            replaced = (v for v in check_records_on(target) if self._replaces(v, take_over))
            forget_check_records(target, [record.owner for record in replaced])
        return results

    def _replaces(self, other: CheckRecord, take_over: bool) -> bool:
        """A hand-written builder that was renamed or moved leaves a record under its old id."""
        if other.owner == self._blank.owner or not other.owner.startswith(_BY_NAME):
            return False
        names = {check.name for check in other.checks}
        anonymous = any(name.partition(" ")[0] == "lambda" for name in names)
        return take_over or (names <= self.listed.keys() and not anonymous)

    def _save(self, record: CheckRecord) -> None:
        for target in self._targets:
            try:
                save_check_record(target, record)
            except StoreConfigurationError as error:
                raise ConfigurationError(
                    f"the checks of {record.builder} cannot be recorded, so a failed one would "
                    f"hold nothing back. Let its login write the manifest: {error}"
                ) from None


def _result(name: str, check: Check, stores: Sequence[Any]) -> CheckResult:
    try:
        answer = check(*stores)
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return CheckResult(name, headline(error), user_traceback(error))
    if answer is None:
        return CheckResult(name)
    if (kind := type(answer).__name__) in ("bool", "bool_"):  # NumPy's too
        return CheckResult(name, "" if answer else "it returned False")
    # A count or a list may be of what is good or of what is bad.
    return CheckResult(name, f"it returned a value of type {kind}, and not True, False or None")
