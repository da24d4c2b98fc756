"""Deciding what each candidate needs, whether a scan or a change feed found it.

A candidate is a pair of rows for one key. The *expected* row comes from the sources, and the
*stored* row from the target. If only the first exists, the item is new. If only the second does,
the document is a leftover. If both do, their revisions and the stored tag decide.
"""

from __future__ import annotations

from collections.abc import Callable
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
from prefect_builders.incremental.planner.foreign import NO_ONE, ForeignDocuments
from prefect_builders.incremental.protocol import PlannerOptions
from prefect_builders.incremental.target.keyed import DUPLICATED
from prefect_builders.stores.documents.values import Document

NO_DETAILS = "it failed in an earlier run"

# Plain integers, because arithmetic on an enum is slow, and this runs for every stale item.
_NEW = WorkFlag.NEW.value
_LOGGED = WorkFlag.LOGGED.value
_FAILED_BEFORE = WorkFlag.FAILED_BEFORE.value
_DAMAGED = WorkFlag.DAMAGED.value


class Comparison:
    """Compares what a clean build would make with what is stored, and fills in `findings`.

    Documents that are not the builder's own are passed to `foreign`. `tag` is the tag that the run
    will write. `should_retry` takes the key of a failed item, and says whether to try it again.
    """

    def __init__(
        self,
        lineage: Lineage,
        tag: Tag,
        options: PlannerOptions,
        findings: Findings,
        foreign: ForeignDocuments,
        should_retry: Callable[[Any], bool],
    ) -> None:
        self._lineage = lineage
        self._tag = tag
        self._options = options
        self._full = options.full
        self._findings = findings
        self._foreign = foreign
        self._should_retry = should_retry
        self._compared_field = "rev"
        self._new_items: list[Expected] = []

    def compare(self, candidates: Candidates) -> None:
        """Work out what each of the candidates needs."""
        self._compared_field = "read" if candidates.by_content else "rev"
        # This loop sees every key of a scan, so it indexes the rows and keeps its state in locals.
        # A row is (key, revision, hint or tag). Once a tag has been found current, any other
        # document with that tag needs only its revision compared.
        current_tags: set[Any] = set()
        new_items = self._new_items
        unchanged = 0
        for expected, stored in candidates.pairs:
            if not stored:
                new_items.append(expected)  # type: ignore[arg-type]
                if len(new_items) == limits.NEW_AT_ONCE:
                    self._flush_new_items()
            elif not expected:
                self._add_unexpected(stored)
            elif stored[2] in current_tags and expected[1] == stored[1]:
                unchanged += 1
            elif self._is_current(expected, stored):
                current_tags.add(stored[2])
                unchanged += 1
        self._flush_new_items()
        self._findings.unchanged += unchanged

    def build(self, expected: Expected, reason: Reason, flags: int = 0) -> bool:
        """Add an item to the work. Return False if the run's limit leaves it out."""
        if self._new_items:  # so that the work stays in key order
            self._flush_new_items()
        key, _, hint = expected
        return self._findings.add_work((key, flags, hint), reason, self._lineage.weight(hint))

    def _flush_new_items(self) -> None:
        """Pass the buffered new items to the findings, all in one call."""
        weight_of = self._lineage.weight
        work = [(key, _NEW, hint) for key, _, hint in self._new_items]
        weights = [weight_of(hint) for _, _, hint in self._new_items]
        self._findings.add_new(work, weights)
        self._new_items.clear()

    def _is_current(self, expected: Expected, stored: Stored) -> bool:
        """Return whether the document is good as it is. If it is not, record what it needs."""
        key, revision, _ = expected
        stored_revision = stored[1]
        tag_text, log_entry = _tag_and_log_entry(stored)
        flags = 0
        if log_entry:
            flags |= _LOGGED
        if tag_text is None:
            flags |= _NEW

        if stored_revision is DAMAGED:
            self.build(expected, Reason.REPAIRED, flags | _DAMAGED)
            return False
        if tag_text in ("", DUPLICATED):
            self._foreign.add_unmarked(expected, flags, duplicated=tag_text == DUPLICATED)
            return False
        tag = marks.parse_tag(tag_text) if tag_text else None
        if tag and tag.owner != self._tag.owner:
            self._foreign.add_marked(expected, flags, tag)
            return False

        same_code = tag and tag.fingerprint == self._tag.fingerprint
        same_input = marks.same_revision(revision, stored_revision)
        if log_entry and self._is_unchanged_since_failure(expected, log_entry):
            self._add_earlier_failure(expected, flags, as_failure(log_entry))
        elif not tag:
            self.build(expected, Reason.NEW, flags)
        elif not same_code and not self._may_keep(tag, same_input, log_entry):
            self.build(expected, Reason.BUILDER_CHANGED, flags)
        elif stored_revision is EXPIRED:
            self.build(expected, Reason.EXPIRED, flags)
        elif log_entry or not same_input or tag.state in (State.ORPHAN, State.ARCHIVED):
            lookups = self._lineage.differing_lookups(revision, stored_revision)
            self._findings.lookups.update(lookups)
            self.build(expected, Reason.LOOKUP_CHANGED if lookups else Reason.CHANGED, flags)
        elif tag.state is State.FAILED:
            self._add_earlier_failure(expected, flags, Failure(key, NO_DETAILS))
        elif not same_code:
            self._findings.add_kept(expected)
        elif self._full and tag.run != self._tag.run:  # a retried run skips what it has rebuilt
            self.build(expected, Reason.FORCED)
        else:
            return True
        return False

    def _may_keep(self, tag: Tag, same_input: bool, log_entry: Document | None) -> bool:
        """Return whether `keep_results` covers a document that other code has built."""
        if self._full or not self._options.keep_results:
            return False
        return same_input and tag.state is State.OK and not log_entry

    def _is_unchanged_since_failure(self, expected: Expected, log_entry: Document) -> bool:
        """Return whether the item failed with the code and the input that it has now."""
        if log_entry["fingerprint"] != self._tag.fingerprint:
            return False
        _, revision, _ = expected
        return marks.same_revision(revision, log_entry.get(self._compared_field))

    def _add_earlier_failure(self, expected: Expected, flags: int, failure: Failure) -> None:
        """Try a failed item again if the run should, and otherwise count it as still failing."""
        key, _, _ = expected
        if self._full or self._should_retry(key):
            if self.build(expected, Reason.FAILED, flags | _FAILED_BEFORE):
                return
            self._findings.beyond_limit -= 1  # the item counts once, as a failure
        else:
            self._findings.count(Reason.FAILED, key)
        self._findings.add_untried_failure(failure)

    def _add_unexpected(self, stored: Stored) -> None:
        """Deal with a key that is stored, although the sources do not give it."""
        key, _, _ = stored
        tag_text, log_entry = _tag_and_log_entry(stored)
        if self._options.query:  # the query hides the key, so a clean build may well make it
            if log_entry:
                self._findings.add_untried_failure(as_failure(log_entry))
            else:
                self._findings.outside_query += 1
            return
        if log_entry:
            self._findings.needless_failures.add(key)
        if tag_text is None:
            return
        owner = NO_ONE if tag_text in ("", DUPLICATED) else marks.parse_tag(tag_text).owner
        if owner == self._tag.owner:
            self._findings.leftovers.add(key)
        else:
            self._foreign.add_unexpected(key, owner)


def _tag_and_log_entry(stored: Stored) -> tuple[str | None, Document | None]:
    """Return the key's tag and its entry in the failure log. Either is None if it is missing."""
    _, _, tag = stored
    if isinstance(tag, Logged):
        return tag.tag, tag.entry
    return tag, None
