"""The items of a builder that groups its source's documents."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from prefect_builders.errors import ConfigurationError, StoreError
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import Touched, source_role
from prefect_builders.incremental.changes.links import links_from, links_to
from prefect_builders.incremental.group_key import group_criteria, group_key
from prefect_builders.incremental.lineages.bundles import Wanted, in_bundles
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem
from prefect_builders.incremental.lineages.source import SourceDocument, SourceView
from prefect_builders.incremental.lineages.source_scan import SourceScan
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.mirror import MEMBERS
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.paths import get_path, getter
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.feed import Feed
from prefect_builders.stores.finder import Finder

FORMER_MEMBER = "former member"
"""The role of the links from an orphaned group to the keys that were its members."""


class Members(list[Document]):
    """A group's documents. `unlisted` holds keys that its target document must not claim."""

    unlisted: frozenset[Any] = frozenset()


@lru_cache(maxsize=64)
def key_function(properties: tuple[str, ...], key_field: str) -> Callable[[Document], Any]:
    """Return a function from a source document to the key of its group."""
    getters = [getter(path) for path in properties]
    key = group_key(properties, key_field)
    if len(getters) == 1:  # This runs twice for every document, so the usual case has no loop.
        (get,) = getters
        return lambda document: key((get(document),))
    return lambda document: key([get(document) for get in getters])


def members_field(source: Any) -> str:
    """Return the field in which a group's document lists the keys of its members."""
    return f"{source.key}s"


def _by_group(row: tuple[Any, ...]) -> Any:
    """Return the sort key of a member's row, which starts with the key of its group."""
    return order_key(row[0])


def _read_of(keys: Sequence[Any], reads: Sequence[str]) -> str:
    """Return the `read` of a group, given the key and the `read` of each member."""
    return marks.combined_read(reads, lambda digests: marks.combined(keys, digests))


class ManyToOne(Lineage):
    """An item is a group's documents. Its hint is their keys.

    Groups are formed here, from one pass over the source, and members are read by key. So the
    grouping properties need no index, and may hold any value.
    """

    outlives_documents = True
    forms_groups = True

    def __init__(self, source: SourceView, properties: Sequence[str], key_field: str) -> None:
        super().__init__([source])
        source.require(properties)
        self.properties = properties
        self.key_field = key_field
        self.group_of = key_function(tuple(properties), key_field)

    @property
    def source(self) -> SourceView:
        return self.sources[0]

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        return map(itemgetter(0), self.expected_with_fields((), by_content, near))

    def expected_with_fields(
        self, fields: Sequence[str], by_content: bool, near: list[Any] | None
    ) -> Iterator[tuple[Expected, Sequence[Any]]]:
        """Yield each row of `expected`, with these fields of each of the group's members."""
        for group, keys, revisions, documents in self._groups(fields, by_content, near):
            revision = _read_of(keys, revisions) if by_content else marks.combined(keys, revisions)
            yield (group, revision, keys), documents

    def expected_keys(self) -> Iterator[Expected]:
        for group, keys, _, _ in self._groups((), False, None, with_revisions=False):
            yield group, "", keys

    def _groups(
        self,
        fields: Sequence[str],
        by_content: bool,
        near: list[Any] | None,
        with_revisions: bool = True,
    ) -> Iterator[tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any]]]:
        """Yield each group's key, in order, with its members' keys, revisions and fields."""
        only = group_criteria(self.properties, self.key_field, near) if near else None

        def in_group_order() -> Iterator[tuple[Any, ...]]:
            rows = SourceScan(self.source, [*self.properties, *fields], only).rows(by_content)
            # Only what the caller needs goes through the sort.
            group_of = self.group_of
            members = (
                (group_of(document), key, with_revisions and revision, document if fields else None)
                for key, revision, document in rows
            )
            ordered = sort_on_disk(members, _by_group)
            # Taking the first row reads the whole source, so any lost moment shows here.
            first = list(islice(ordered, 1))
            return chain(first, ordered)

        for _, members in groupby(self.source.at_moment_or_now(in_group_order), _by_group):
            group_keys, keys, revisions, documents = zip(*members, strict=True)
            yield group_keys[0], keys, revisions, documents

    def selected(self, query: Document) -> Iterator[Any]:
        matching = self.source.matching(query, self.properties)
        return sort_on_disk(map(self.group_of, matching), order_key)

    @cached_property
    def _member_finder(self) -> Finder:
        group_of = self.group_of
        store = self.source.present_store
        return Finder(store, self.properties, lambda doc: [order_key(group_of(doc))])

    def look_again(self) -> None:
        super().look_again()
        self._member_finder.forget()

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        return self.source.at_moment_or_now(lambda: self._absent(keys))

    def _absent(self, keys: Sequence[Any]) -> list[Any]:
        store = self.source.store
        present = set()
        fields = [*self.properties, *marks.STATE_FIELDS]
        for some in key_lists(keys):
            criteria = group_criteria(self.properties, self.key_field, some)
            for narrowing in self._member_finder.narrowings(map(order_key, some), criteria):
                narrowed = both(self.source.query, criteria, narrowing)
                for member in store.scan(store.key, fields, narrowed, few=True):
                    if marks.is_live(member):
                        present.add(order_key(self.group_of(member)))
        return [key for key in keys if order_key(key) not in present]

    def check(self) -> None:
        super().check()
        store = self.source.store
        for path in self.properties:
            fields = fields_instead_of(store, path)
            if fields and not self.source.is_empty():
                raise ConfigurationError(
                    f"no document in {store.name} has the grouping property {path!r} "
                    f"(the fields of one: {fields}). Check its spelling."
                )

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        return list(hint)

    def weight(self, hint: Any) -> int:
        return len(hint)

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        for groups, members in self._bundles(wanted):
            by_key: dict[Any, list[SourceDocument]] = {}
            for found in members:
                by_key.setdefault(order_key(found.key), []).append(found)
            for group, planned_keys in groups:
                if item := self._item(group, planned_keys, by_key):
                    yield item

    def _read_members(self, groups: Wanted) -> Iterator[SourceDocument]:
        distinct = {order_key(key): key for _, keys in groups for key in keys}
        return self.source.read(list(distinct.values()))

    def _bundles(self, wanted: Wanted) -> Iterator[tuple[Wanted, list[SourceDocument]]]:
        """Yield bundles of groups with their members. A lost moment gives way to the present."""
        done = 0
        try:
            for groups, members in in_bundles(wanted, self.weight, self._read_members):
                done += len(groups)
                yield groups, members
        except StoreError:
            if not self.source.moment:
                raise
            self.source.read_as_of(None)
            yield from in_bundles(wanted[done:], self.weight, self._read_members)

    def _item(
        self, group: Any, planned_keys: Any, by_key: dict[Any, list[SourceDocument]]
    ) -> ReadItem | None:
        """Return the group as it is now, or None if every member has left since the plan."""
        this_group = order_key(group)
        members = Members()
        sources = []
        problem = ""
        for key in dict.fromkeys(map(order_key, planned_keys)):
            with_this_key = by_key.get(key, ())
            is_shared = len(with_this_key) > 1
            for found in with_this_key:
                if order_key(self.group_of(found.document)) != this_group:
                    if not is_shared:
                        self.source.regrouped += 1
                    continue
                if is_shared:
                    found = found.as_shared()
                    members.unlisted |= {key}
                problem = problem or self.source.problem(found)
                members.append(found.document)
                sources.append(found)
            if not is_shared:  # The function may alter the document, so no other group may get it.
                by_key.pop(key, None)
        if not members:
            return None
        keys, revisions, digests, *_ = zip(*sources, strict=True)
        ids = [document["_id"] for document in members if "_id" in document]
        stamp = {
            "rev": marks.combined(keys, revisions),
            "read": _read_of(keys, digests),
            "from": links_to(source_role(0), ids),
        }
        return group, stamp, members, problem

    def touched(self, number: int, ids: list[Any]) -> Touched | None:
        return self.source.at_moment_or_now(lambda: self._touched(ids))

    def _touched(self, ids: list[Any]) -> Touched:
        source = self.source
        keys = source.changed(ids)
        # By key, because a document that shares its key also fails the group of its twin.
        found = source.store.fetch(keys, source.query, [*self.properties, *marks.STATE_FIELDS])
        groups = [self.group_of(document) for document, _ in found if marks.is_live(document)]
        return Touched(groups, links_from(source_role(0), ids) + links_from(FORMER_MEMBER, keys))

    def leftover_stamp(self, document: Document) -> Document:
        """Return a stamp that links an orphaned group to its former members.

        A member that comes back, under any `_id` and in any group, supersedes the orphan.
        """
        members = self._members_in(document)
        return {"from": links_to(FORMER_MEMBER, members)} if isinstance(members, list) else {}

    def _members_in(self, document: Document) -> Any:
        """Return the keys that a group's document lists. A sink's copy has them out of sight."""
        return document.get(MEMBERS) or get_path(document, members_field(self.source.store))

    def prepare_to_follow(self) -> None:
        self.source.store.prepare_as_source(self.properties)

    def advice(self) -> Iterator[str]:
        yield from super().advice()
        store = self.source.present_store
        advice = store.index_advice(self.properties)
        # Only a run that follows a feed asks for the members of a few groups.
        if advice and isinstance(store.feed(), Feed):
            yield advice

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        """Return the keys of the groups that are superseded.

        A group is superseded if another one now has any of its members.
        """
        fields = [target.key, members_field(self.source.store), MEMBERS]
        members_by_group = []
        for document, _ in target.fetch(keys, None, fields):
            members = self._members_in(document)
            if isinstance(members, list):
                members_by_group.append((get_path(document, target.key), members))
        former = [member for _, members in members_by_group for member in members]
        present = self.source.at_moment_or_now(lambda: self.source.present(former))
        return [
            key
            for key, members in members_by_group
            if any(order_key(member) in present for member in members)
        ]
