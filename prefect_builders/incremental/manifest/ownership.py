"""Which of the builders that have written a target is this one.

A builder is its name. The rules here settle the cases in which the name does not say: it has
changed, or it is a default that two builders may have. Where two readings remain, they refuse.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest import refusals
from prefect_builders.incremental.manifest.identity import Identity, is_an_address
from prefect_builders.incremental.manifest.record import Manifest, new_owner
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import DUPLICATED, Target
from prefect_builders.stores.documents.encoding import from_bson, to_bson

_met: set[tuple[str, str, str]] = set()
"""The target, name and `Program.execution` of each builder that this process has planned or run."""


class _Overlap(NamedTuple):
    """The items that a record and this builder both have, and those that only one of them has."""

    shared: int
    left: int
    added: int
    unchanged: int
    """Those of the shared ones whose revision is as the record's builder left it."""


@dataclass
class Ownership:
    """One builder among those of its target.

    Attributes
    ----------
    listed : list of Identity
        The builders of this target that are listed with it, and so are others.
    replaced : set of str
        The owners, beside the one that it becomes, whose documents it takes over.
    """

    me: Identity
    fingerprint: TemplateFingerprint
    lineage: Lineage
    target: Target
    manifests: list[Manifest]
    listed: Sequence[Identity]
    take_over: bool
    replaced: set[str] = field(default_factory=set)

    def own_record(self) -> Manifest:
        """The builder's record as it was left, or an empty one if it is new here."""
        _met.add(self._meeting(self.me.name))
        if found := self._exact(self.manifests) or self._exact(self._records):
            return self._confirmed(found)
        free = [record for record in self._records if not self.listed_as(record)]
        # Among builders with stages, the first stage has settled who is who.
        free = [record for record in free if not (record.part_of and self.me.part_of)]
        if found := self._same_name(free) or self._renamed(free) or self._replaced(free):
            self._absorb(found, free)
            return found
        return Manifest.from_tags(new_owner(self.me, {record.owner for record in self._records}))

    def listed_as(self, record: Manifest) -> Identity | None:
        """The listed builder that a record belongs to, if there is one."""
        for other in self.listed:
            if other.name_digest == record.name_digest and (
                other.name != self.me.name or other.scope_digest == record.scope_digest
            ):
                return other
        return None

    def may_be_me(self, record: Manifest) -> bool:
        """Whether nothing shows the record to be another builder's. Two chosen names do."""
        if self.listed_as(record):
            return False
        return self._is_dropped(record) or not (record.named and self.me.named)

    def _meeting(self, name: str) -> tuple[str, str, str]:
        return self.target.store.identity, name, self.me.place.program.execution

    def _is_dropped(self, record: Manifest) -> bool:
        """Whether the program that made the record's builder now makes this one, and not that."""
        program = self.me.place.program
        if not record.was_made_by(program):
            return False
        if program.loaded:
            return True
        if self._meeting(record.name) in _met:
            return False
        if record.was_written_in(program):
            return record.was_edited_out_of(program)
        # It may yet make it, so this counts only where no clash of keys would show a rename.
        return not self.target.keyed_by_item

    def has_my_code(self, record: Manifest) -> bool:
        if record.name:
            return record.likeness == self.fingerprint.likeness
        return record.fingerprint == self.fingerprint.digest

    def has_others(self, owner: str) -> bool:
        records = vars(self).get("_records", self.manifests)
        return any(record.owner != owner for record in records)

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        """A fingerprint of each owner that has documents. It takes a scan of the target."""
        return {tag.owner: tag.fingerprint for tag in sorted(self.target.all_tags())}

    @cached_property
    def _records(self) -> list[Manifest]:
        recorded = {manifest.owner for manifest in self.manifests}
        others = (each for each in self._fingerprints.items() if each[0] not in recorded)
        return [*self.manifests, *(Manifest.from_tags(*each) for each in others)]

    def _exact(self, records: list[Manifest]) -> Manifest | None:
        me = self.me
        for record in records:
            if me.part_of and (record.part_of == me.part_of or record.owner == me.former_owner):
                return record
            same = (record.name_digest, record.scope_digest) == (me.name_digest, me.scope_digest)
            if same and not record.part_of:
                return record
        return None

    def _confirmed(self, record: Manifest) -> Manifest:
        """Other code is an edit, unless it could be another builder's."""
        if not record.name or self.has_my_code(record):
            return record
        if record.name != self.me.name:  # a later stage, which follows the first through a rename
            return self._if_taking_over([record], refusals.RENAMED)
        twins = (other for other in self.listed if other.place.has_run)
        if any((twin.name, twin.scope) == (self.me.name, self.me.scope) for twin in twins):
            return self._if_taking_over([record], refusals.TWINS)
        if self._may_be_a_namesake(record) and not (
            self.target.keyed_by_item and self._overlap(record.owner).shared
        ):
            return self._if_taking_over([record], refusals.ELSEWHERE)
        return record

    def _may_be_a_namesake(self, record: Manifest) -> bool:
        return not self.me.named and record.was_made_elsewhere(self.me.place.file)

    def _same_name(self, free: list[Manifest]) -> Manifest | None:
        """The builder with another query or source."""
        namesakes = list(filter(self._has_my_name, free))
        with_documents = [record for record in namesakes if record.owner in self._fingerprints]
        if not with_documents:
            return namesakes[0] if namesakes else None
        if self.me.named and len(with_documents) == 1:
            return with_documents[0]
        certain = [record for record in with_documents if self._cannot_be_another(record)]
        if len(certain) == 1:
            return certain[0]
        likely = certain or list(filter(self._has_my_form, with_documents)) or with_documents
        return self._if_taking_over(likely, refusals.SAME_NAME)

    def _has_my_name(self, record: Manifest) -> bool:
        return record.name_digest == self.me.name_digest or record.given_name == self.me.given_name

    def _has_my_form(self, record: Manifest) -> bool:
        """A window that moves keeps the form of its query. Queries that meet by chance do not."""
        before = record.recorded_queries()
        now = from_bson(to_bson({"": [query for _, query in self.me.scope]}))[""]
        return before is None or _form(before) == _form(now)

    def _is_edited_out(self, record: Manifest) -> bool:
        """Whether it is dropped, and is not a listed builder whose query or source has changed."""
        known = {(each.name, each.scope_digest) for each in self.manifests}
        changed = {each.name for each in self.listed if (each.name, each.scope_digest) not in known}
        written = record.was_written_in(self.me.place.program)
        return written and record.name not in changed and self._is_dropped(record)

    def _cannot_be_another(self, record: Manifest) -> bool:
        """Two builders cannot make the same documents, so one that makes this one's is this one."""
        before, now = record.recorded_queries(), [query for _, query in self.me.scope]
        if before == now and record.target not in ("", self.target.store.identity):
            return True  # the stores were moved together
        # A store in memory has a new identity in each process, which is no sign of anything.
        may_be_reloaded = before == now and not all(map(is_an_address, self.me.sources))
        if self._may_be_a_namesake(record) and not may_be_reloaded:
            return False
        if not (self.target.keyed_by_item or self.has_my_code(record)):
            return False  # other code gives the same source other outputs
        shared, left, added, unchanged = self._overlap(record.owner)
        if record.sources not in ([], self.me.sources):
            # Two collections can share a few keys by chance. If they share all, as orders and
            # refunds that are both numbered from 1 do, a flat map's outputs can still differ.
            keys_decide = self.target.keyed_by_item or may_be_reloaded
            return bool((shared if keys_decide else unchanged) and not left)
        return bool(shared and (self._has_my_form(record) or not (left and added)))

    def _overlap(self, owner: str) -> _Overlap:
        self.target.owner, counts, unchanged = owner, Counter[tuple[bool, bool]](), 0
        for wants, has in side_by_side(self.lineage.expected(), self.target.built()):
            tag = marks.parse_tag(has[2]) if has and has[2] not in ("", DUPLICATED) else None
            theirs = bool(tag and tag.owner == owner and tag.state != State.ORPHAN)
            counts[bool(wants), theirs] += 1
            unchanged += bool(wants and has and theirs and marks.same_revision(wants[1], has[1]))
        return _Overlap(counts[True, True], counts[False, True], counts[True, False], unchanged)

    def _renamed(self, free: list[Manifest]) -> Manifest | None:
        """The builder under another name: it reads the same documents."""
        alike = [record for record in free if record.scope_digest == self.me.scope_digest]
        for record in alike:
            if self.has_my_code(record):
                return record
        others = (r for r in free if r.owner in self._fingerprints and self.may_be_me(r))
        unclear = [record for record in others if record in alike or self._shares_items(record)]
        return self._if_taking_over(unclear, refusals.RENAMED) if unclear else None

    def _shares_items(self, record: Manifest) -> bool:
        """Only for a flat map, where no clash of keys would show it."""
        if self.target.keyed_by_item or record.sources != self.me.sources:
            return False
        return bool(self._overlap(record.owner).shared)

    def _replaced(self, free: list[Manifest]) -> Manifest | None:
        """The builder under another name, and with another query or source."""
        me, others = self.me, [record for record in free if record.owner in self._fingerprints]
        # A name is how the user declares a second builder beside one that has none.
        others = [record for record in others if record.named or not me.named]
        if dropped := list(filter(self._is_edited_out, others)):
            return self._if_taking_over(dropped, refusals.DROPPED)
        unnamed = (r for r in others if not r.named and r.sources == me.sources)
        unclear = [record for record in unnamed if self._meeting(record.name) not in _met]
        return (
            self._if_taking_over(unclear, refusals.UNNAMED, all_of_them=True) if unclear else None
        )

    def _absorb(self, mine: Manifest, free: list[Manifest]) -> None:
        """A flat map whose query now covers another's items would give their outputs twice."""
        rewritten = not self._has_my_form(mine)
        dropped = [
            record
            for record in free
            if record.owner not in (mine.owner, *self.replaced)
            and (rewritten or record.likeness == mine.likeness)
            and self._is_edited_out(record)
            and self._shares_items(record)
        ]
        if dropped and self._can_merge:
            self.replaced.add(self._if_taking_over(dropped, refusals.DROPPED).owner)

    @property
    def _can_merge(self) -> bool:
        """A first stage cannot, as each builder's later stage has documents elsewhere."""
        return bool(self.me.part_of or not self.me.phase)

    def _if_taking_over(
        self, records: list[Manifest], question: str, all_of_them: bool = False
    ) -> Manifest:
        others = " and ".join(sorted({record.label for record in records}))
        names = {"target": self.target.name, "me": repr(self.me.given_name), "other": others}
        all_of_them = all_of_them or all(map(self._is_edited_out, records))
        if len(records) > 1 and not (all_of_them and self._can_merge):
            raise ConfigurationError(refusals.SEVERAL.format(count=len(records), **names))
        if not self.take_over:
            names |= {"file": self.me.place.program.name, "home": " and ".join(records[0].files)}
            raise ConfigurationError(question.format(**names))
        self.replaced |= {record.owner for record in records[1:]}
        return records[0]


def _form(query: Any) -> Any:
    """A query without the bounds and lists that its operators take."""
    if isinstance(query, dict):
        return {
            name: _form(value) if name.startswith("$") or isinstance(value, dict) else value
            for name, value in query.items()
        }
    return [_form(part) for part in query if isinstance(part, dict)] if type(query) is list else []
