"""What makes a watched builder stale with no write to any store: time, and the files it reads."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from prefect_builders.errors import BuildersError
from prefect_builders.incremental import present
from prefect_builders.incremental.changes.window import next_crossing
from prefect_builders.incremental.expiry import next_expiry
from prefect_builders.incremental.reads.file_log import FileLog
from prefect_builders.incremental.reads.file_versions import (
    NOT_READ_AGAIN,
    FileVersion,
    version_now,
)
from prefect_builders.incremental.records import Records
from prefect_builders.watch.pace import QUIET_SECONDS

HORIZON = timedelta(seconds=QUIET_SECONDS)
"""By then there is another round anyway, which looks further ahead."""


@dataclass
class Alarms:
    """`due` is when a document next expires, or a moving query next takes in or lets go of one.

    The `files` are read from `file_log` only once the builder is idle, which spares busy rounds.
    """

    due: datetime | None = None
    file_log: FileLog | None = None
    files: list[FileVersion] = field(default_factory=list)

    @classmethod
    def after_round(cls, records: Records) -> Alarms:
        horizon = present.now() - records.now + HORIZON
        moving = [source for source in records.lineage.sources if callable(source.given_query)]
        moments = [next_crossing(source, records.now, horizon) for source in moving]
        if records.definition.expires is not None:
            moments.append(next_expiry(records.target, records.now, horizon))
        return cls(min(filter(None, moments), default=None), records.file_log)

    def have_rung(self) -> bool:
        if self.due and self.due <= present.now():
            return True
        self._load_files()
        # With the newest signatures, the next look need not read the files again.
        versions = [version_now(each.path, each.access, each) for each in self.files]
        if [each.digest for each in versions] != [each.digest for each in self.files]:
            return True
        self.files = versions
        return False

    def _load_files(self) -> None:
        if self.file_log is None:
            return
        with suppress(BuildersError):  # The next look tries again.
            _, files = self.file_log.latest()
            self.files = [each for each in files if each.digest != NOT_READ_AGAIN]
            self.file_log = None
