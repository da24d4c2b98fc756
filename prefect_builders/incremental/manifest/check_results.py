"""The last results of a builder's checks, kept in the manifest for builders downstream to read.

Format 1 has one document for each builder with checks: `format`, `owner` (`checks:` and the
builder's id), `builder`, `checks` (each with `name`, `error` and `traceback`), `unchecked`, `at`,
`fields` and `memories`. An enricher's is beside the collection that it enriches, where readers look
for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from prefect_builders import withholding
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.values import Document

FORMAT = 1
PREFIX = "checks:"


@dataclass(frozen=True)
class CheckResult:
    """How one check ended. `error` is empty if it passed."""

    name: str
    error: str = ""
    traceback: str = ""

    def as_reported(self) -> CheckResult:
        """Return the result as a report may hold it. That is less under `error_details=False`."""
        if not (self.error and withholding.is_withholding()):
            return self
        return CheckResult(self.name, *withholding.without_details(self.error, self.traceback))


@dataclass(frozen=True)
class CheckRecord:
    """One builder's last results. `unchecked` says that a run has begun to write since.

    `fields` are those that an enricher writes. Any other builder has none, and writes them all.
    `memories` has what each ready-made check noted when it last passed, by the check's id.
    """

    owner: str
    builder: str
    checks: Sequence[CheckResult] = ()
    unchecked: bool = False
    fields: Sequence[str] = ()
    memories: Mapping[str, Document] = field(default_factory=dict)

    @property
    def failed(self) -> list[CheckResult]:
        return [check for check in self.checks if check.error]


def _manifest_beside(store: Any) -> closing[Store]:
    """Open the manifest beside a store, for use in a `with` statement."""
    return closing(as_store(store).sibling(manifest.SUFFIX, manifest.KEY))


def check_records_on(store: Any) -> list[CheckRecord]:
    """Return the records of all the store's builders, or none if the login may not read them."""
    with suppress(StoreConfigurationError), _manifest_beside(store) as records:
        return list(_read(records))
    return []


def check_records_for_reader(source: Store, targets: Sequence[Store]) -> list[CheckRecord]:
    """Return the records on a source that concern the builder which writes `targets`.

    A builder does not wait for its own target. An enricher waits only for the fields that it uses.
    """
    if any(target.identity == source.identity for target in targets):
        return []
    records = check_records_on(source)
    for target in targets:
        if isinstance(target, EnrichedStore) and target.collection.identity == source.identity:
            used = target.depends_on
            return [each for each in records if not each.fields or used.intersection(each.fields)]
    return records


def _read(records: Store) -> Iterator[CheckRecord]:
    """Yield the records of checks in a manifest, which holds the builders' own records too."""
    for entry in records.query({"checks": {"$exists": True}}):
        checked(entry, "the record of checks", FORMAT)
        checks = [CheckResult(**each) for each in entry["checks"]]
        owner = entry[manifest.KEY].removeprefix(PREFIX)
        yield CheckRecord(
            owner,
            entry["builder"],
            checks,
            entry["unchecked"],
            entry.get("fields", ()),
            entry.get("memories", {}),
        )


def save_check_record(store: Any, record: CheckRecord) -> None:
    """Store a builder's results in the manifest beside its target, `store`."""
    entry = asdict(record) | {manifest.KEY: PREFIX + record.owner, "at": datetime.now(UTC)}
    with _manifest_beside(store) as records:
        records.update([{"format": FORMAT, **entry}])


def forget_check_records(store: Any, owners: Sequence[str]) -> None:
    """Remove the records of these builders from the manifest beside `store`."""
    if owners:
        with _manifest_beside(store) as records:
            records.delete([PREFIX + owner for owner in owners])
