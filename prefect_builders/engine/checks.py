"""Running a builder's checks, and holding back the builders that read a target that failed one.

A run calls `Checks.begin` before it writes, and `Checks.run` afterwards. The results are saved
beside the target. Before another builder reads that target, its run calls `hold_back`, which raises
if a saved result is a failure.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from prefect_builders.engine.ready_checks import CheckFeeds, CheckHistory, ReadyCheck, forget_notes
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
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers.faults import headline, user_traceback

_BY_NAME = "name:"
"""How the id of a hand-written builder begins."""
_BOOLEAN_TYPES = ("bool", "bool_")  # The second is NumPy's.


def validate_checks(given: Any, targets: Sequence[Any]) -> None:
    """Raise `ConfigurationError` unless the user's `checks` can be run on these targets."""
    if not (isinstance(given, list | tuple) and all(map(callable, given))):
        raise ConfigurationError(f"checks must be a list of functions, not {given!r}.")
    if given and not targets:
        raise ConfigurationError("checks are given the builder's targets, and it has none.")
    for check in given:
        if inspect.iscoroutinefunction(check) or inspect.isgeneratorfunction(check):
            raise ConfigurationError(f"the check {_name_of(check)} must be a plain function.")
        if isinstance(check, ReadyCheck) and len(targets) > 1:
            raise ConfigurationError(
                f"the check {check} is for one target, and the builder has {len(targets)}. Say "
                "which, as in `lambda first, second: check(second)`."
            )


def checks_of(builder: object) -> dict[str, Check]:
    """Return a builder's checks by name. Those that have the same name are numbered.

    A user's class may have an attribute `checks` for another purpose, and so may one of maggma's.
    """
    given = getattr(builder, "checks", ())
    if not (hasattr(builder, "build_takes_checks") and isinstance(given, list | tuple)):
        return {}
    functions = list(filter(callable, given))
    uses = Counter(map(_name_of, functions))
    numbers = Counter[str]()
    checks = {}
    for function in functions:
        name = _name_of(function)
        numbers[name] += 1
        checks[f"{name} {numbers[name]}" if uses[name] > 1 else name] = function
    return checks


def stores_of_checks(checks: Mapping[str, Check]) -> list[Store]:
    """Return the stores, other than the target, that any ready-made checks read."""
    ready = [check for check in checks.values() if isinstance(check, ReadyCheck)]
    return [store for check in ready for store in check.other_stores]


def _name_of(check: Check) -> str:
    function = check.func if isinstance(check, partial) else check
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")  # as of "<lambda>"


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
    """One builder's checks, with their record beside each of its targets.

    Attributes
    ----------
    listed : mapping
        The checks, by name.
    """

    def __init__(self, definition: Definition, owner: str) -> None:
        self.listed = definition.checks
        self._targets = [whole_collection(target) for target in definition.targets]
        self._blank = CheckRecord(owner, definition.name)
        for target in definition.targets:
            if isinstance(target, EnrichedStore):  # Its `owner` is unique only in its own records.
                self._blank = CheckRecord(target.claim.id, definition.name, fields=target.writes)
        self._owner = self._blank.owner

    def last(self) -> CheckRecord:
        """Return the builder's record, or one without results if there is none."""
        return self._stored() or self._blank

    def _stored(self) -> CheckRecord | None:
        records = check_records_on(self._targets[0]) if self._targets else []
        for record in records:
            if record.owner == self._owner:
                return replace(record, checks=[check.as_reported() for check in record.checks])
        return None

    def begin(self, will_write: bool, allow_deletes: bool = False) -> None:
        """Note that writes are coming, so that a run that is killed does not look checked.

        With `allow_deletes`, the ready-made checks forget the past, and so accept a lower count.
        If the builder no longer has any checks, its record goes.
        """
        if self.listed:
            if will_write or allow_deletes:
                last = self.last()
                memories = {key: {} for key in last.memories} if allow_deletes else last.memories
                record = replace(self._blank, checks=last.checks, memories=memories)
                self._save(replace(record, unchecked=will_write or last.unchecked))
        elif stored := self._stored():
            for target in self._targets:
                forget_notes(target, list(stored.memories))
                forget_check_records(target, [self._owner])

    def run(self, stores: Sequence[Any], take_over: bool) -> tuple[CheckResult, ...]:
        """Call each check, and record the results. The user's own checks are given `stores`."""
        old_memories = self.last().memories if self.listed else {}
        memories: dict[str, Document] = {}
        feeds = CheckFeeds()

        def examine(check: ReadyCheck) -> None:
            memories[check.id] = old_memories.get(check.id, {})  # It stays unless the check passes.
            history = CheckHistory(
                memory=dict(memories[check.id]),
                feeds=feeds,
                owns_target=not self._blank.fields,
            )
            check.examine(self._targets[0], history)
            memories[check.id] = history.after_passing()

        results = []
        for name, check in self.listed.items():
            if isinstance(check, ReadyCheck) and len(self._targets) == 1:
                results.append(_result_of(name, partial(examine, check)))
            else:
                results.append(_result_of(name, partial(check, *stores)))
        if results:
            forget_notes(self._targets[0], list(old_memories.keys() - memories.keys()))
            self._save(replace(self._blank, checks=results, memories=memories))
        if results or take_over:
            self._forget_replaced(take_over)
        return tuple(results)

    def _forget_replaced(self, take_over: bool) -> None:
        """Remove the record that a hand-written builder left before it was renamed or moved."""
        for target in self._targets:
            replaced = [
                record.owner
                for record in check_records_on(target)
                if record.owner != self._owner
                and record.owner.startswith(_BY_NAME)
                and (take_over or self._has_every_check_of(record))
            ]
            forget_check_records(target, replaced)

    def _has_every_check_of(self, record: CheckRecord) -> bool:
        names = {check.name for check in record.checks}
        # Two lambdas have the same name without being the same check.
        has_lambda = any(name.split(" ")[0] == "lambda" for name in names)
        return names <= self.listed.keys() and not has_lambda

    def _save(self, record: CheckRecord) -> None:
        for target in self._targets:
            try:
                save_check_record(target, record)
            except StoreConfigurationError as error:
                raise ConfigurationError(
                    f"the checks of {record.builder} cannot be recorded, so a failed one would "
                    f"hold nothing back. Let its login write the manifest: {error}"
                ) from None


def _result_of(name: str, call: Callable[[], object]) -> CheckResult:
    """Call one check. It passes by returning None or True."""
    try:
        answer = call()
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return CheckResult(name, headline(error), user_traceback(error))
    if answer is None:
        return CheckResult(name)
    kind = type(answer).__name__
    if kind in _BOOLEAN_TYPES:
        return CheckResult(name, "" if answer else "it returned False")
    # A count or a list may be of what is good or of what is bad.
    return CheckResult(name, f"it returned a value of type {kind}, and not True, False or None")
