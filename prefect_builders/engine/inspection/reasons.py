"""Why one item of one template is stale, or is not.

`explain.py` gathers an item's `Facts`, and `explanation` turns them into a state and sentences.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, Literal, Protocol, runtime_checkable

from prefect_builders.engine.report import place_in
from prefect_builders.incremental import expiry, marks
from prefect_builders.incremental.lineages.with_lookups import SEPARATOR
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.incremental.manifest.shown_values import changes_in_words
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target import orphans
from prefect_builders.incremental.target.orphans import OrphanPolicy
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

State = Literal["up to date", "waiting", "stale", "failed", "orphan", "left out"]
MEMBERS_SHOWN = 5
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
    source, lookups, target
        The values: what a run would give the function now, the answer of each look-up, and the
        item's documents in the target. A list is cut to its first members.
    """

    builder: str
    key: Any
    state: State
    reasons: list[str] = field(default_factory=list)
    stored_revision: Any = None
    source_revision: Any = None
    source: Any = None
    lookups: dict[str, Any] = field(default_factory=dict)
    target: list[Document] = field(default_factory=list)


@dataclass(frozen=True)
class Facts:
    """What the sources, the target and the failure log hold of one item.

    `stamp` is the part of a mark that says what a build would read now. It is empty if a clean
    build would not make the item. `planned` says whether the next run builds the item. `problem`
    says why it would fail before its function is called, as for a required look-up.
    """

    key: Any
    stamp: Document
    documents: list[Document]
    failure: Document | None
    planned: bool
    item: Any = None
    problem: str = ""

    @property
    def results(self) -> list[Document]:
        """The documents that the function gave, without placeholders and failure records."""
        stored = [each for each in self.documents if not marks.is_placeholder(each)]
        return [each for each in stored if not marks.is_failure(each)]

    @property
    def mark(self) -> Document:
        """The mark of the item's first document, or an empty dict if that has none."""
        marked = self.documents and marks.tag_of(self.documents[0])
        return self.documents[0][marks.FIELD] if marked else {}


def explanation(records: Records, facts: Facts) -> Explanation:
    """Work out an item's state from the facts, with the reasons in words."""
    state: State
    if not facts.stamp:
        state = "orphan"
        reasons = ["no source document gives it any more", _fate(records, facts)]
    else:
        reasons = list(_changes(records, facts))
        state = "stale" if reasons or facts.planned else "up to date"
        failure = facts.failure
        if not failure and "error" in facts.mark:
            failure = facts.mark
        if failure:
            state = "failed"
            reasons = [*_failure(failure, facts), *reasons]
        elif state == "up to date":
            reasons = ["built by the present code, from its source as it is now"]
        elif not facts.planned:
            reasons.append(UNNOTICED)
        elif not reasons:
            reasons = ["its documents in the target are not as a run left them"]
        if facts.problem and facts.problem not in reasons:
            reasons.append(f"as it is now, it cannot be built: {facts.problem}")
    if facts.stamp and facts.documents and all(map(marks.is_placeholder, facts.documents)):
        reasons.append("it has no document, as the function gave it none")
    return Explanation(
        records.definition.name,
        facts.key,
        state,
        reasons,
        stored_revision=facts.mark.get("rev"),
        source_revision=facts.stamp.get("rev"),
        source=facts.item,
        lookups={name: shown(answer) for name, answer in answers_of(facts.stamp).items()},
        target=shown([each for each in facts.documents if not marks.is_placeholder(each)]),
    )


@runtime_checkable
class Showable(Protocol):
    """An item that is no document, such as a map-reduce's key with its values."""

    def as_shown(self) -> Document: ...


def shown(value: Any) -> Any:
    """Return a document without our bookkeeping, or the first documents of a list."""
    if isinstance(value, list | tuple | Iterator):
        return [shown(member) for member in islice(value, MEMBERS_SHOWN)]
    if isinstance(value, Showable):
        return {name: shown(each) for name, each in value.as_shown().items()}
    if isinstance(value, dict):
        return {name: each for name, each in value.items() if name not in marks.BOOKKEEPING}
    return value


def is_leaving(records: Records, facts: Facts) -> bool:
    """Say whether an orphan still counts downstream, and will not after the next run."""
    counts_downstream = any(map(marks.is_live, facts.results))
    return counts_downstream and (
        not records.definition.archive or _will_be_deleted(records, facts)
    )


def _will_be_deleted(records: Records, facts: Facts) -> bool:
    superseded = records.lineage.superseded([facts.key], records.target.store)
    return bool(records.definition.delete_orphans or superseded)


def _fate(records: Records, facts: Facts) -> str:
    """Say what the next run does with an orphan."""
    if not facts.results:
        return "it has no result in the target, so the next run only forgets it"
    if _will_be_deleted(records, facts):
        return "the next run deletes it"
    if records.definition.orphan_policy is OrphanPolicy.MOVE:
        return f"the next run moves it to {records.target.name}.{orphans.SUFFIX}"
    if records.definition.archive:
        return "it goes on counting, as the builder is an archive"
    if any(map(marks.is_live, facts.documents)):
        return "the next run marks it, and builders downstream then leave it out"
    return "builders downstream leave it out"


def _failure(failure: Document, facts: Facts) -> Iterator[str]:
    """Yield the sentences about a failed item, beginning with its error."""
    where = place_in(failure.get("traceback") or "")
    yield failure["error"] + (f" ({where})" if where else "")
    if any(map(marks.is_live, facts.results)):
        yield "the target keeps its last good document"
    failed_on = failure.get("rev")
    if facts.planned and failed_on and not marks.same_revision(facts.stamp["rev"], failed_on):
        yield "its input has changed since it failed, so the next run tries it again"


def _changes(records: Records, facts: Facts) -> Iterator[str]:
    """Yield a sentence for each thing that has changed since the item was built."""
    mark = facts.mark
    stamp = facts.stamp
    if not facts.documents:
        yield "the target has no document for it"
        return
    if not mark or marks.parse_tag(mark["tag"]).owner != records.target.owner:
        if facts.planned:
            yield "its document is not this builder's"
        return
    tag = marks.parse_tag(mark["tag"])
    if tag.fingerprint != records.fingerprint.digest:
        yield _changed_parts(records)
    if (expires := mark.get(expiry.FIELD)) and expires <= expiry.as_stored(records.now):
        yield f"it expired at {expires:%Y-%m-%d %H:%M:%S} UTC"
    if tag.state in (marks.State.ORPHAN, marks.State.ARCHIVED):
        yield "it was an orphan, and its source has come back"
    lookups = records.lineage.differing_lookups(stamp["rev"], mark.get("rev"))
    yield from (f"the look-up {name!r} has another answer" for name in lookups)
    if marks.same_revision(stamp["rev"], mark.get("rev")) or records.by_content:
        if mark.get("read", stamp["read"]) != stamp["read"]:
            yield "its source has other content than was read, under the same last_updated"
    elif not lookups:
        yield _source_change(mark.get("rev"), stamp["rev"])
    if not all(map(marks.is_as_written, map(records.target.store.as_stored, facts.documents))):
        yield "its document was edited after it was built"


def _source_change(stored: Any, present: Any) -> str:
    was = _date_in(stored)
    now = _date_in(present)
    if was and now and was != now:
        return f"built when its source had the date {was}, and its source now has {now}"
    return "its source has changed since it was built"


def _date_in(revision: Any) -> datetime | None:
    """Return the source's `last_updated`, if the revision has it and not a digest in its place."""
    own_part = str(revision).removeprefix("#").partition(SEPARATOR)[0]
    if ":" not in own_part:
        return None
    try:
        return to_datetime(own_part)
    except ValueError:
        return None


def _changed_parts(records: Records) -> str:
    if parts := changes_in_words(records.definition.builder, records.fingerprint, records.before):
        return f"changed in the builder: {', '.join(parts)}"
    return "it was built by other code, or with other parameters"
