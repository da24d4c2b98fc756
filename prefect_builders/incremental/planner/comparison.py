"""Deciding what each candidate needs, however it was found."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.candidates import (
    DAMAGED,
    EXPIRED,
    Candidates,
    Logged,
    Stored,
)
from prefect_builders.incremental.failures import Failure, as_failure
from prefect_builders.incremental.lineages.lineage import Expected, Lineage
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner.findings import Findings, WorkFlag
from prefect_builders.incremental.planner.foreign import ForeignDocuments
from prefect_builders.incremental.protocol import PlanOptions
from prefect_builders.incremental.target.keyed import DUPLICATED
from prefect_builders.stores.documents.values import Document

NO_DETAILS = "it failed in an earlier run"
_NEW, _LOGGED, _FAILED_BEFORE, _DAMAGED = map(int, WorkFlag)


class Comparison:
    """Sorts candidates into `findings`. Those that are not the builder's own go to `foreign`.

    `tag` is what the run will write. `retries` says whether to try a failed item again, by its key.
    """

    def __init__(
        self,
        lineage: Lineage,
        tag: Tag,
        options: PlanOptions,
        findings: Findings,
        foreign: ForeignDocuments,
        retries: Callable[[Any], bool],
    ) -> None:
        self._lineage, self._tag, self._options = lineage, tag, options
        self._findings, self._foreign = findings, foreign
        self._full, self._retries = options.full, retries
        self._compared = "rev"
        self._new: list[Expected] = []

    def compare(self, candidates: Candidates) -> None:
        self._compared = "read" if candidates.by_content else "rev"
        settled: set[Any] = set()  # tags under which an unchanged revision needs no second look
        unchanged, new = 0, self._new
        for wants, has in candidates.pairs:
            if not has:
                new.append(wants)  # type: ignore[arg-type]
                if len(new) == limits.NEW_AT_ONCE:
                    self._add_new()
            elif not wants:
                self._unexpected(has)
            elif has[2] in settled and wants[1] == has[1]:
                unchanged += 1
            elif self._is_current(wants, has):
                settled.add(has[2])
                unchanged += 1
        self._add_new()
        self._findings.unchanged += unchanged

    def _add_new(self) -> None:
        weights = list(map(self._lineage.weight, map(itemgetter(2), self._new)))
        self._findings.add_new([(key, _NEW, hint) for key, _, hint in self._new], weights)
        self._new.clear()

    def build(self, wants: Expected, reason: Reason, status: int = 0) -> bool:
        if self._new:  # the work stays in key order
            self._add_new()
        key, _, hint = wants
        return self._findings.add_work((key, status, hint), reason, self._lineage.weight(hint))

    def _is_current(self, wants: Expected, has: Stored) -> bool:
        """Whether the document is good as it is. If not, note what it needs."""
        text, entry = _opened(has)
        status = _LOGGED * bool(entry) | _NEW * (text is None)
        if has[1] is DAMAGED:
            self.build(wants, Reason.REPAIRED, status | _DAMAGED)
            return False
        if text in ("", DUPLICATED):
            self._foreign.add_unmarked(wants, status, duplicated=bool(text))
            return False
        tag = marks.parse_tag(text) if text else None
        if tag and tag.owner != self._tag.owner:
            self._foreign.add_marked(wants, status, tag)
            return False
        same_code = tag and tag.fingerprint == self._tag.fingerprint
        same_input = marks.same_revision(wants[1], has[1])
        if entry and self._failed_as_it_is(wants, entry):
            self._failed_before(wants, status, as_failure(entry))
        elif not tag:
            self.build(wants, Reason.NEW, status)
        elif not same_code and not self._may_keep(tag, same_input, entry):
            self.build(wants, Reason.BUILDER_CHANGED, status)
        elif has[1] is EXPIRED:
            self.build(wants, Reason.EXPIRED, status)
        elif entry or not same_input or tag.state in (State.ORPHAN, State.ARCHIVED):
            lookups = self._lineage.differing_lookups(wants[1], has[1])
            self._findings.lookups.update(lookups)
            self.build(wants, Reason.LOOKUP_CHANGED if lookups else Reason.CHANGED, status)
        elif tag.state is State.FAILED:
            self._failed_before(wants, status, Failure(wants[0], NO_DETAILS))
        elif not same_code:
            self._findings.add_kept(wants)
        elif self._full and tag.run != self._tag.run:  # or else this run is being retried
            self.build(wants, Reason.FORCED)
        else:
            return True
        return False

    def _may_keep(self, tag: Tag, same_input: bool, entry: Document | None) -> bool:
        wanted = self._options.keep_results and not self._full
        return wanted and same_input and tag.state is State.OK and not entry

    def _failed_as_it_is(self, wants: Expected, entry: Document) -> bool:
        same_code = entry["fingerprint"] == self._tag.fingerprint
        return same_code and marks.same_revision(wants[1], entry.get(self._compared))

    def _failed_before(self, wants: Expected, status: int, failure: Failure) -> None:
        if not (self._full or self._retries(wants[0])):
            self._findings.count(Reason.FAILED, wants[0])
        elif self.build(wants, Reason.FAILED, status | _FAILED_BEFORE):
            return
        else:
            self._findings.beyond_limit -= 1  # it counts once, as a failure
        self._findings.add_untried_failure(failure)

    def _unexpected(self, has: Stored) -> None:
        key, (text, entry) = has[0], _opened(has)
        if self._options.query:  # which hides the key: a clean build may well make it
            if entry:
                self._findings.add_untried_failure(as_failure(entry))
            else:
                self._findings.outside_query += 1
            return
        if entry:
            self._findings.needless_failures.add(key)
        if text is None:
            return
        owner = "" if text in ("", DUPLICATED) else marks.parse_tag(text).owner
        if owner == self._tag.owner:
            self._findings.leftovers.add(key)
        else:
            self._foreign.add_unexpected(key, owner)


def _opened(has: Stored) -> tuple[str | None, Document | None]:
    """The document's tag, or None if there is no document, and its entry in the failure log."""
    return (has[2].tag, has[2].entry) if isinstance(has[2], Logged) else (has[2], None)
