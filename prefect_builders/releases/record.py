"""Which of a target's generations is which, in one document in `<target>._releases`.

Format 1 has `format`, a random `save` that each save renews, and the fields of `ReleaseRecord`.
"""

from __future__ import annotations

import secrets
from contextlib import closing
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime

from prefect_builders.errors import StoreUnavailable
from prefect_builders.incremental.formats import checked
from prefect_builders.stores import Store

FORMAT = 1
SUFFIX = "_releases"
KEY = "_id"
_ENTRY = "releases"


class OtherRelease(StoreUnavailable):
    """Another process has changed a target's releases since this one looked."""


@dataclass(frozen=True)
class Swap:
    """A swap that has been decided on. Whoever finds it can finish it.

    Attributes
    ----------
    release : str
        The release that is being published, or rolled back.
    incoming, outgoing : int
        The generation that becomes live, and the one that the live target becomes.
    suffixes : list of str
        The side stores that are swapped with the target.
    """

    is_rollback: bool
    release: str
    incoming: int
    outgoing: int
    suffixes: list[str]


@dataclass(frozen=True)
class ReleaseRecord:
    """Which generation of a target has which role. A generation with no role may be dropped.

    Generations are numbered from 1, so a 0 in `reserved`, `staged` or `previous` means that there
    is no such generation.

    Attributes
    ----------
    last_number : int
        The highest number that has been given out. None is given twice.
    reserved : int
        The generation that is being filled with a copy of the live one.
    staged_release, live_release : str
        Ids that the targets of one release have in common.
    published : datetime, optional
        When `live_release` was published.
    """

    last_number: int = 0
    reserved: int = 0
    staged: int = 0
    previous: int = 0
    staged_release: str = ""
    live_release: str = ""
    published: datetime | None = None
    swap: Swap | None = None
    save: str = ""

    @property
    def is_publishing(self) -> bool:
        """Whether a `publish` has begun and not ended, as it is under way or was killed."""
        if self.swap:
            return not self.swap.is_rollback
        return bool(self.staged and self.reserved)

    @property
    def in_use(self) -> set[int]:
        """The generations that must not be dropped."""
        numbers = {self.reserved, self.staged, self.previous}
        if self.swap:
            numbers |= {self.swap.incoming, self.swap.outgoing}
        return numbers


def read_record(target: Store) -> ReleaseRecord:
    """Return the target's record, which is empty if it has never had a release."""
    with closing(target.sibling(SUFFIX, KEY)) as store:
        entry = store.query_one({KEY: _ENTRY})
    if entry is None:
        return ReleaseRecord()
    checked(entry, "the record of releases", FORMAT)
    values = {each.name: entry[each.name] for each in fields(ReleaseRecord)}
    if entry["swap"]:
        values["swap"] = Swap(**entry["swap"])
    return ReleaseRecord(**values)


def save_record(target: Store, record: ReleaseRecord) -> ReleaseRecord:
    """Store a changed record, and return it. Raise `OtherRelease` if another was saved first."""
    saved = replace(record, save=secrets.token_hex(8))
    condition = {"save": record.save} if record.save else None
    with closing(target.sibling(SUFFIX, KEY)) as store:
        if not store.replace_if({KEY: _ENTRY, "format": FORMAT, **asdict(saved)}, condition):
            raise OtherRelease(
                f"another run is staging, publishing or rolling back {target.name}. Try again "
                "when it has ended."
            )
    return saved
