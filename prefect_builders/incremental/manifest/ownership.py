"""Which of a target's documents are a builder's own.

1. A builder is its name.
2. A target has one builder, unless they are listed together or each says `shares_target=True`. An
   unknown name is a rename if nothing else changed.
3. A builder with a default name stops when its source changes, or its query changes in more than
   its bounds.

A run that breaks a rule stops before it writes, unless it is told to take over.

`Records` calls `Ownership.own_record` at the start of each run. That first finds the builder's
record, and then checks that every other builder with documents in the target may stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest import refusals
from prefect_builders.incremental.manifest.identity import Identity, addresses
from prefect_builders.incremental.manifest.queries import differ_only_in_bounds
from prefect_builders.incremental.manifest.record import Manifest, Sharing, new_owner
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.older_formats.manifests import upgraded_record
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import DUPLICATED, Target
from prefect_builders.stores.adapters.enriched.store import EnrichedStore


@dataclass
class Ownership:
    """Finds a builder's record among those of its target, and checks that the others may stay.

    Attributes
    ----------
    manifests : list of Manifest
        The records in the target's manifest.
    listed : list of Identity
        The other builders of this target that are listed with this one.
    replaced : set of str
        The owners, beside the one that it becomes, whose documents it takes over.
    sharing : Sharing
        Why it may share the target, for its new record.
    """

    me: Identity
    fingerprint: TemplateFingerprint
    lineage: Lineage
    target: Target
    manifests: list[Manifest]
    listed: Sequence[Identity]
    take_over: bool
    replaced: set[str] = field(default_factory=set)
    sharing: Sharing = field(default_factory=Sharing)
    _records: list[Manifest] = field(init=False)
    """The manifest's records and, once the target has been scanned, those known from tags alone."""
    _with_documents: set[str] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._records = [self._upgraded(record) for record in self.manifests]
        # A builder that is known by its name alone has no scope, and stands for all its stages.
        self.listed = [
            other
            for other in self.listed
            if other.writes_pairs == self.me.writes_pairs or not other.scope
        ]

    def _upgraded(self, record: Manifest) -> Manifest:
        """Return the record, with the `part_of` that format 1 did not store filled in."""
        return upgraded_record(record, self.me, self.lineage)

    def own_record(self) -> Manifest:
        """Return the builder's record as it was left, or an empty one if it is new here."""
        mine = self._find_record()
        if mine is None or (self.take_over and not mine.is_called(self.me)):
            # What the builder that it replaces has shared does not pass to this one.
            self.sharing = self._sharing(None)
        else:
            self.sharing = self._sharing(mine)
        unwelcome = self._unwelcome_builders(mine)
        if unwelcome and self.take_over:
            mine = mine or self._predecessor(unwelcome)
        if unwelcome and not self.me.writes_pairs:  # a first stage leaves them to the later one
            enriches = isinstance(self.target.store, EnrichedStore)
            refusal = refusals.OTHER_ENRICHER if enriches else refusals.OTHER_BUILDER
            self._require_take_over(refusal, unwelcome)
            self.replaced |= {record.owner for record in unwelcome if record is not mine}
        if mine is None:
            taken = {record.owner for record in self._records}
            mine = Manifest.from_tags(new_owner(self.me, taken))
        return mine

    def listed_as(self, record: Manifest) -> Identity | None:
        """Return the listed builder that a record belongs to, if there is one."""
        namesakes = [other for other in self.listed if record.is_called(other)]
        for other in namesakes:
            if record.describes(other):
                return other
        for other in namesakes:
            if not self._is_recorded(other):  # its source or its query has been edited
                return other
        return None

    def has_my_code(self, record: Manifest) -> bool:
        """Return whether the record was left by the code that this builder has now."""
        if record.name:
            return record.logic_digest == self.fingerprint.logic_digest
        return record.fingerprint == self.fingerprint.digest

    def has_others(self, owner: str) -> bool:
        """Return whether the target is known to have a builder other than this owner."""
        return any(record.owner != owner for record in self._records)

    # Which record is this builder's

    def _find_record(self) -> Manifest | None:
        """Find the record by an exact match, or else by the name alone, or else as a rename."""
        found = self._exact_match()
        if found is None:
            self._scan()
            found = self._exact_match()
        if found:
            self._confirm_edit(found)
            return found
        free = [record for record in self._records if self._may_become(record)]
        return self._same_name(free) or self._renamed(free)

    def _exact_match(self) -> Manifest | None:
        """Find the record with this builder's name, source and query, or with its first stage."""
        me = self.me
        for record in self._records:
            if me.part_of and record.part_of == me.part_of:
                return record
            if record.describes(me) and not record.part_of:
                return record
        return None

    def _confirm_edit(self, record: Manifest) -> None:
        """Stop the run if the record has other code, and that may not be a mere edit.

        It may not be if the name has changed too, or if a listed builder fits the record as well.
        """
        if not record.name or self.has_my_code(record):
            return
        if record.name != self.me.name:  # a later stage, which follows the first through a rename
            self._require_take_over(refusals.OTHER_BUILDER, [record])
        elif any(record.describes(twin) and twin.scope == self.me.scope for twin in self.listed):
            self._require_take_over(refusals.TWINS, [record])

    def _may_become(self, record: Manifest) -> bool:
        """Return whether this builder may continue the record, as no other has a claim to it."""
        if record.part_of and self.me.part_of:  # their first stages have settled who is who
            return False
        holder = self.listed_as(record)
        if holder is None:
            return True
        return record.is_called(self.me) and not record.describes(holder)

    def _same_name(self, free: list[Manifest]) -> Manifest | None:
        """Find this builder's record by its name, after its query or source has been edited.

        `free` holds the records that this builder may continue. The *candidates* are those that
        have the builder's name and have documents in the target. If there is no candidate, return
        any free record with the name, or None.

        If the user chose the name, there is one candidate and no rival wants it, return that one.
        Otherwise the name is not enough: a default name, for example, may belong to two builders.
        The record must then be *alike*, with the same sources and a query that differs at most in
        its bounds, as `{"year": {"$gt": 2020}}` differs from `{"year": {"$gt": 2021}}`.

        In doubtful cases an alike record must also own a document for one of this builder's items.
        If exactly one record passes, return it. Return None if none passes and every candidate
        suits a rival. In any other case raise `ConfigurationError`, unless the run takes over. It
        then continues the record that is most like this builder.
        """
        namesakes = [record for record in free if record.is_called(self.me)]
        candidates = [record for record in namesakes if self._has_documents(record)]
        if not candidates:
            return namesakes[0] if namesakes else None
        # A rival is another listed builder with the same name and no record that matches exactly.
        rivals = [other for other in self.listed if other.name == self.me.name]
        rivals = [other for other in rivals if not self._is_recorded(other)]
        if self.me.named and len(candidates) == 1 and not rivals:
            return candidates[0]

        def suits_a_rival(record: Manifest) -> bool:
            return any(self._reads_as_before(rival, record) for rival in rivals)

        alike = [record for record in candidates if self._reads_as_before(self.me, record)]
        contested = len(alike) > 1 or self.me.shares_target or any(map(suits_a_rival, alike))
        # If a record could be another builder's, or its query was not stored, ask for more
        # evidence: the record must own a live document for one of this builder's items.
        if contested or not all(record.queries for record in alike):
            alike = [record for record in alike if self._builds_items_of(record)]
        if len(alike) == 1:
            return alike[0]
        unclear = alike or [record for record in candidates if not suits_a_rival(record)]
        if unclear:
            self._require_take_over(refusals.DEFAULT_NAME, unclear)
        return self._predecessor(unclear)

    def _reads_as_before(self, builder: Identity, record: Manifest) -> bool:
        """Return whether, for all that the record shows, only the query's bounds have changed."""
        moved_together = record.target != self.target.store.identity
        if not moved_together and addresses(record.sources) != addresses(builder.sources):
            return False
        recorded = record.recorded_queries()
        return recorded is None or differ_only_in_bounds(recorded, builder.queries)

    def _builds_items_of(self, record: Manifest) -> bool:
        """Return whether this builder has an item whose live document is the record's."""
        self.target.owner = record.owner
        for expected, built in side_by_side(self.lineage.expected(), self.target.built()):
            if not (expected and built):
                continue
            _, _, tag_text = built
            if tag_text in ("", DUPLICATED):
                continue
            tag = marks.parse_tag(tag_text)
            if tag.owner == record.owner and tag.state != State.ORPHAN:
                return True
        return False

    def _renamed(self, free: list[Manifest]) -> Manifest | None:
        """Find the record that differs from this builder only in its name."""
        for record in free:
            if record.scope_digest == self.me.scope_digest and self.has_my_code(record):
                return record
        return None

    def _predecessor(self, records: list[Manifest]) -> Manifest | None:
        """Choose the record to continue in a take-over, so that the most documents are kept."""

        def resemblance(record: Manifest) -> tuple[bool, bool]:
            return record.scope_digest == self.me.scope_digest, self.has_my_code(record)

        return max(filter(self._may_become, records), key=resemblance, default=None)

    # Which other builders may stay

    def _sharing(self, mine: Manifest | None) -> Sharing:
        """Return what this run records of why the builder may share its target."""
        before = mine.sharing if mine else Sharing(declared=False)
        others = [each for each in self._records if each is not mine and not self.listed_as(each)]
        if before.declared is None:
            inherited = any(other.sharing.predates_declarations for other in others)
        else:
            inherited = before.inherited and bool(others)
        names = sorted({other.given_name for other in self.listed})
        listed_with = names if self.me.in_a_list else before.listed_with
        return Sharing(self.me.shares_target, inherited, listed_with)

    def _unwelcome_builders(self, mine: Manifest | None) -> list[Manifest]:
        """Return the builders with documents here that this one may not share the target with."""
        if mine and any(map(self._is_new, self.listed)):
            return []  # The new builder's own run decides, as it may be a renamed one.
        others = [record for record in self._records if record is not mine]
        unknown = [record for record in others if not self._may_stay(record)]
        return [record for record in unknown if self._has_documents(record)]

    def _may_stay(self, other: Manifest) -> bool:
        """Return whether this builder may share the target with another."""
        sharing = self.sharing
        if self.listed_as(other):
            return True
        if (sharing.declared or sharing.inherited) and self._agrees_to_share(other):
            return True
        if self.me.in_a_list:
            return False
        # A builder that is run by itself goes by the last list that either was in.
        return other.given_name in sharing.listed_with or (
            self.me.given_name in other.sharing.listed_with
        )

    def _agrees_to_share(self, record: Manifest) -> bool:
        """Return whether another builder allows sharing, or shared before that had to be said."""
        sharing = record.sharing
        if sharing.declared is not None:
            return sharing.declared or sharing.inherited
        if not record.name:  # there is no manifest in which it could have said so
            return True
        others = (other for other in self._records if other is not record)
        return any(other.sharing.predates_declarations for other in others)

    # What the target and its manifest show

    def _is_recorded(self, builder: Identity) -> bool:
        """Return whether some record has this builder's name, sources and queries."""
        return any(record.describes(builder) for record in self._records)

    def _is_new(self, builder: Identity) -> bool:
        """Return whether no record has this builder's name."""
        return not any(record.is_called(builder) for record in self._records)

    def _has_documents(self, record: Manifest) -> bool:
        return record.owner in self._scan()

    def _scan(self) -> set[str]:
        """Return the owners that have documents in the target, which is scanned only once.

        An owner that the manifest lacks is given a record that is made from its tags.
        """
        if self._with_documents is None:
            fingerprints = {tag.owner: tag.fingerprint for tag in sorted(self.target.all_tags())}
            recorded = {record.owner for record in self._records}
            for owner, fingerprint in fingerprints.items():
                if owner not in recorded:
                    self._records.append(self._upgraded(Manifest.from_tags(owner, fingerprint)))
            self._with_documents = set(fingerprints)
        return self._with_documents

    def _require_take_over(self, refusal: str, records: list[Manifest]) -> None:
        """Raise the refusal, about the builders of these records, unless the run takes over."""
        if self.take_over:
            return
        others = " and ".join(sorted({record.label for record in records}))
        me = repr(self.me.given_name)
        raise ConfigurationError(refusal.format(target=self.target.name, me=me, others=others))
