"""The record of the files that a builder's results were made from, in a store beside its target.

The records come in generations. While every file of the latest generation is as it was recorded,
that generation goes on. Otherwise a new one begins, and its name goes into the fingerprint, which
makes every document stale. The first generation has no name, so recording a file rebuilds nothing.

A process records a file before it writes any result that may come from it. So a kill loses no
record, and a file that had two contents in one generation ends it, whatever it holds afterwards.

Format 1 has one document for each `FileVersion`: `format`, `owner`, `generation`, `path`, `look`,
`digest`, `signature`, and `from_project` if the path starts at the builder's own folder. One more
document, with no `path`, opens each generation but the first.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.reads.active_guard import Permit
from prefect_builders.incremental.reads.declared import untracked_paths
from prefect_builders.incremental.reads.file_versions import FileAccess, FileVersion, version_now
from prefect_builders.incremental.reads.files_read import News, files_read_by
from prefect_builders.incremental.user_builder import FileReader
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_files"
KEY = "entry"
FILES_NAMED = 3


@dataclass(frozen=True)
class FileGeneration:
    """A stretch of time in which none of the files that a builder reads has changed.

    `name` sorts after the names of earlier generations. `changed` has the paths whose change began
    this one, and is empty once the generation is in the log.
    """

    name: str = ""
    changed: tuple[str, ...] = ()

    @property
    def changed_files(self) -> str:
        """The changed paths, for a message."""
        named = ", ".join(self.changed[:FILES_NAMED])
        others = len(self.changed) - FILES_NAMED
        if others > 0:
            named += f" and {others:,} more"
        return named


def has_file_records(builder: FileReader) -> bool:
    """Say whether any builder of this one's target has recorded a file."""
    with suppress(StoreConfigurationError), _log_beside(builder.target) as store:
        return store.query_one(properties=[KEY]) is not None
    return False


@contextmanager
def _log_beside(target: Any) -> Iterator[Store]:
    with closing(as_store(target).sibling(SUFFIX, KEY)) as store:
        yield store


class FileLog:
    """Reads and writes the file records of one builder, whose id is `owner`."""

    def __init__(self, builder: FileReader, owner: str, permit: Permit) -> None:
        self._builder = builder
        self._owner = owner
        self._permit = permit

    def latest(self) -> tuple[str, list[FileVersion]]:
        """Return the latest generation's name, and those of its files that are not `untracked`."""
        entries: list[Document] = []
        with suppress(StoreConfigurationError), _log_beside(self._builder.target) as store:
            found = store.query({"owner": self._owner})
            entries = [checked(entry, "the record of files", FORMAT) for entry in found]
        name = max((entry["generation"] for entry in entries), default="")
        in_generation = [entry for entry in entries if entry["generation"] == name]
        versions = [self._version(entry) for entry in in_generation if "path" in entry]
        exempt = untracked_paths(self._builder)
        followed = [
            version
            for version in versions
            if not any(map(Path(version.path).absolute().is_relative_to, exempt))
        ]
        return name, followed

    def generation_now(self) -> FileGeneration:
        """Return the generation that results would belong to now. Nothing is written."""
        name, versions = self.latest()
        changed = [version for version in versions if not version.is_current()]
        if not changed:
            return FileGeneration(name)
        number = int(name.partition("-")[0] or 0) + 1
        contents = sorted(version_now(each.path, each.access).digest for each in changed)
        paths = sorted({version.path for version in changed})
        return FileGeneration(f"{number:09}-{hashed([name, contents], 12)}", tuple(paths))

    def begin(self, generation: FileGeneration) -> None:
        """Before a run writes, open its generation and record what this process has read."""
        if generation.changed:
            opening = self._entry(generation.name, {})
            earlier = {"owner": self._owner, "generation": {"$lt": generation.name}}
            with _log_beside(self._builder.target) as store:
                store.update([opening])
                store.remove_docs(earlier)
        files_read_by(self._builder).start_over()
        self.record(generation.name)

    def inherit(self, owner: str, generation: str) -> None:
        """Take on the files of a replaced builder, whose documents become this one's."""
        _, versions = FileLog(self._builder, owner, self._permit).latest()
        if versions:
            self._write(generation, News(versions, []))
            with _log_beside(self._builder.target) as store:
                store.remove_docs({"owner": owner})

    def record(self, generation: str) -> None:
        """Record what the code has read in this process since the last call."""
        files = files_read_by(self._builder)
        news = files.take_news((self._owner, generation))
        try:
            if news.read or news.withdrawn:
                self._write(generation, news)
        except StoreConfigurationError as error:
            files.start_over()
            path = (news.read or news.withdrawn)[0].path
            raise ConfigurationError(
                f"{self._builder.name} reads {path}, and cannot record that: {error} Allow it, or "
                f"name the file in track=[Path({path!r})]."
            ) from None
        except BaseException:
            files.start_over()
            raise

    def _write(self, generation: str, news: News) -> None:
        """Delete the entries of withdrawn versions, and store those that the log lacks."""
        entries = [self._entry_for(generation, version) for version in news.read]
        withdrawn = [self._entry_for(generation, version)[KEY] for version in news.withdrawn]
        with _log_beside(self._builder.target) as store:
            if withdrawn:
                store.delete(withdrawn)
            found = store.fetch([entry[KEY] for entry in entries], None, [KEY, "signature"])
            stored = {(entry[KEY], entry["signature"]) for entry, _ in found}
            new = [entry for entry in entries if (entry[KEY], entry["signature"]) not in stored]
            if new:
                store.put([store.encode(entry) for entry in new])

    def _entry_for(self, generation: str, version: FileVersion) -> Document:
        """Return the document that records one version of a file.

        A path inside the project is made relative, because a deployment may check the project out
        into another folder for each run.
        """
        path = version.path
        project = self._permit.project
        from_project = bool(project) and Path(path).is_relative_to(project)
        if from_project:
            path = os.path.relpath(path, self._permit.folder)
        fields = {"path": os.fsencode(path), "from_project": from_project}
        fields |= {"look": str(version.access), "digest": version.digest}
        return self._entry(generation, fields) | {"signature": version.signature}

    def _entry(self, generation: str, fields: Document) -> Document:
        """Return a document of the log. Its key is a digest, so equal records share one key."""
        entry = {"owner": self._owner, "generation": generation, **fields}
        return {KEY: hashed(repr(entry)), "format": FORMAT, **entry}

    def _version(self, entry: Document) -> FileVersion:
        """Return the version that a document records. This is the inverse of `_entry_for`."""
        path = os.fsdecode(entry["path"])
        if entry["from_project"]:
            path = os.path.normpath(Path(self._permit.folder, path))
        return FileVersion(path, FileAccess(entry["look"]), entry["digest"], entry["signature"])
