"""Why one item of one template is stale, or is not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from prefect_builders.engine.report import place_in
from prefect_builders.incremental import marks
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target import orphans
from prefect_builders.incremental.target.orphans import OrphanPolicy
from prefect_builders.stores.documents.values import Document

State = Literal["up to date", "waiting", "stale", "failed", "orphan", "left out"]
UNNOTICED = "no run will notice that by itself: rebuild it with --full --query"


@dataclass
class Explanation:
    """One item of one builder.

    Attributes
    ----------
    reasons : list of str
        Why it is in that state, in words.
    stored_revision, source_revision
        What its document was built from, and what its sources have now.
    """

    builder: str
    key: Any
    state: State
    reasons: list[str] = field(default_factory=list)
    stored_revision: Any = None
    source_revision: Any = None


@dataclass(frozen=True)
class Facts:
    """What the stores hold of an item. `stamp` is empty if a clean build would not make it."""

    key: Any
    stamp: Document
    documents: list[Document]
    failure: Document | None
    planned: bool

    @property
    def mark(self) -> Document:
        marked = self.documents and marks.tag_of(self.documents[0])
        return self.documents[0][marks.FIELD] if marked else {}


def explanation(records: Records, facts: Facts) -> Explanation:
    state: State
    if not facts.stamp:
        state, reasons = "orphan", ["no source document gives it any more", _fate(records, facts)]
    else:
        reasons = list(_changes(records, facts))
        state = "stale" if reasons or facts.planned else "up to date"
        if failure := facts.failure or ("error" in facts.mark and facts.mark):
            state, reasons = "failed", [*_failure(failure, facts), *reasons]
        elif state == "up to date":
            reasons = [f"built by the present code, from revision {facts.stamp['rev']}"]
        elif not facts.planned:
            reasons.append(UNNOTICED)
        elif not reasons:
            reasons = ["its documents in the target are not as a run left them"]
    revisions = facts.mark.get("rev"), facts.stamp.get("rev")
    return Explanation(records.builder.name, facts.key, state, reasons, *revisions)


def is_leaving(records: Records, facts: Facts) -> bool:
    """Whether an orphan still counts downstream, and will not after the next run."""
    counts = any(map(marks.is_live, facts.documents))
    return counts and (not records.builder.archive or _will_be_deleted(records, facts))


def _will_be_deleted(records: Records, facts: Facts) -> bool:
    superseded = records.lineage.superseded([facts.key], records.target.store)
    return bool(records.builder.delete_orphans or superseded)


def _fate(records: Records, facts: Facts) -> str:
    if _will_be_deleted(records, facts):
        return "the next run deletes it"
    if OrphanPolicy.of(records.builder) is OrphanPolicy.MOVE:
        return f"the next run moves it to {records.target.name}.{orphans.SUFFIX}"
    if records.builder.archive:
        return "it goes on counting, as the builder is an archive"
    if any(map(marks.is_live, facts.documents)):
        return "the next run marks it, and builders downstream then leave it out"
    return "builders downstream leave it out"


def _failure(failure: Document, facts: Facts) -> Iterator[str]:
    where = place_in(failure.get("traceback") or "")
    yield failure["error"] + (f" ({where})" if where else "")
    if any(map(marks.is_live, facts.documents)):
        yield "the target keeps its last good document"


def _changes(records: Records, facts: Facts) -> Iterator[str]:
    mark, stamp = facts.mark, facts.stamp
    if not facts.documents:
        yield "the target has no document for it"
        return
    if not mark or marks.parse_tag(mark["tag"]).owner != records.target.owner:
        yield from ["its document is not this builder's"] * facts.planned
        return
    tag = marks.parse_tag(mark["tag"])
    if tag.fingerprint != records.fingerprint.digest:
        yield _changed_parts(records)
    if tag.state in (marks.State.ORPHAN, marks.State.ARCHIVED):
        yield "it was an orphan, and its source has come back"
    lookups = records.lineage.differing_lookups(stamp["rev"], mark.get("rev"))
    yield from (f"the look-up {name!r} has another answer" for name in lookups)
    if marks.same_revision(stamp["rev"], mark.get("rev")) or records.by_content:
        if mark.get("read", stamp["read"]) != stamp["read"]:
            yield "its source has other content than was read, under the same last_updated"
    elif not lookups:
        yield f"built from revision {mark.get('rev')}, and its source now has {stamp['rev']}"
    if not all(map(marks.is_as_written, facts.documents)):
        yield "its document was edited after it was built"


def _changed_parts(records: Records) -> str:
    if parts := records.before.changed_parts(records.fingerprint):
        return f"changed in the builder: {', '.join(parts)}"
    return "it was built by other code, or with other parameters"
