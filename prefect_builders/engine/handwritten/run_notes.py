"""A note in the ledger of what a hand-written builder's run was asked to do, and how it ended.

Only a run can tell what such a builder has to do, so its status is made from these notes.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from prefect_builders.engine.protocol import name_of
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.fingerprint.parameters import is_operational, parameters
from prefect_builders.incremental.ledger import Ledger
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.encoding import from_bson, to_bson

VALUE = "note"


@dataclass(frozen=True, kw_only=True)
class RunNote:
    """What is known of one run, over all of its attempts.

    Attributes
    ----------
    began, ended : datetime
        In UTC. `ended` is None until the run has come to its report.
    parameters : str
        A digest of the builder's `simple_parameters`.
    partial : bool
        Whether a query or a limit kept the run to some documents, and it left the others alone.
    narrowed : bool
        Whether the run had a query or a limit at all.
    """

    began: datetime
    parameters: str
    partial: bool = False
    narrowed: bool = False
    ended: datetime | None = None
    built: int = 0
    failed: int = 0


@dataclass(frozen=True)
class RecordedRun:
    """A run in the ledger. `note` is None for one that an earlier release made."""

    at: datetime
    complete: bool
    note: RunNote | None


def simple_parameters(builder: UserBuilder) -> dict[str, Any]:
    """Return the builder's parameters that are numbers or text, and that may decide its results."""
    return {
        name: value
        for name, value in parameters(builder).items()
        if isinstance(value, str | int | float) and not is_operational(name, value)
    }


def read_note(run: Ledger) -> RunNote | None:
    data = run.value(VALUE)
    return RunNote(**from_bson(data)) if data else None


def save_note(run: Ledger, note: RunNote) -> None:
    run.save_value(VALUE, to_bson(asdict(note)), lasting=True)


def recorded_runs(builder: UserBuilder) -> Generator[RecordedRun, None, None]:
    """Yield the builder's runs that the ledger beside its first target knows, newest first."""
    if not builder.targets:
        return
    target = as_store(builder.targets[0])
    with (
        suppress(StoreConfigurationError),  # a login may be limited to the target
        closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store,
    ):
        headers = list(store.query({"builder": {"$exists": True}}, sort={"at": -1}))
        for header in map(ledger.checked, headers):
            if header["builder"].rpartition(":")[0] != name_of(builder):
                continue
            note = read_note(Ledger.of_run(store, header["run"]))
            yield RecordedRun(header["at"], header["complete"], note)
