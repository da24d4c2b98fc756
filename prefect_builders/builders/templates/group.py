"""One target document for each group of source documents."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from prefect_builders.builders.templates.group_key import group_key
from prefect_builders.builders.templates.template import Template, enclose
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint.parts import fingerprint
from prefect_builders.incremental.lineage import Expected, Item, Lineage, in_bundles
from prefect_builders.incremental.source import SHARED_KEY, Source, date_of, getter
from prefect_builders.stores import Store
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import MAX_BYTES, Encoded
from prefect_builders.stores.documents.values import Document, get_path, order_key


class Members(list[Document]):
    """A group's documents. `unlisted` holds keys that its target document must not claim."""

    unlisted: frozenset[Any] = frozenset()


@lru_cache(maxsize=64)
def _key_function(properties: tuple[str, ...], key_field: str) -> Callable[[Document], Any]:
    getters, key = [getter(path) for path in properties], group_key(properties, key_field)
    return lambda document: key([get(document) for get in getters])


def _by_first(row: tuple[Any, ...]) -> Any:
    return order_key(row[0])


class ManyToOne(Lineage):
    """An item is a group's documents. Its hint is their keys.

    Groups are formed here, from one pass over the source, and members are read by key. So the
    grouping properties need no index, and may hold any value.
    """

    def __init__(self, source: Source, target: Any, properties: Sequence[str]) -> None:
        super().__init__([source], target)
        self.source, self.properties = source, properties
        self.group_of = _key_function(tuple(properties), target.key)
        self.members_field = f"{source.store.key}s"

    def expected(self) -> Iterator[Expected]:
        rows = self.source.rows(self.properties)
        members = ((self.group_of(fields), key, revision) for key, revision, fields in rows)
        for _, group in groupby(sort_on_disk(members, _by_first), _by_first):
            names, keys, revisions = zip(*group, strict=True)
            yield names[0], marks.combined(keys, revisions), keys

    def selected(self, query: Document) -> Iterator[Any]:
        matching = self.source.matching(query, self.properties)
        return sort_on_disk(map(self.group_of, matching), order_key)

    def doubts(self) -> Iterator[str]:
        store = self.source.store
        for path in self.properties if store.query_one(properties=[store.key]) else ():
            if not store.query_one({path: {"$exists": True}}, [store.key]):
                yield f"no document in {store.name} has the grouping property {path!r}"

    def weight(self, hint: Any) -> int:
        return len(hint)

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[Item]:
        def read_members(groups: Sequence[tuple[Any, Any]]) -> Iterator[tuple[Any, ...]]:
            keys = {order_key(key): key for _, keys in groups for key in keys}
            return self.source.read(list(keys.values()))

        for groups, found in in_bundles(wanted, self.weight, read_members):
            by_key: dict[Any, list[tuple[Any, ...]]] = {}
            for row in found:
                by_key.setdefault(order_key(row[0]), []).append(row)
            for group, keys in groups:
                if item := self._item(group, keys, by_key):
                    yield item

    def _item(self, group: Any, keys: Any, by_key: dict[Any, list[tuple[Any, ...]]]) -> Item | None:
        """The group as it is now: members may have left since the plan was made."""
        members, listed, revisions, problem = Members(), [], [], ""
        identity = order_key(group)
        for member in dict.fromkeys(map(order_key, keys)):
            rows = by_key.get(member, ())
            for key, revision, document, _ in rows:
                if order_key(self.group_of(document)) == identity:
                    if len(rows) > 1:
                        revision = SHARED_KEY
                        members.unlisted |= {member}
                    problem = problem or self.source.problem(key, revision, document)
                    members.append(document)
                    listed.append(key)
                    revisions.append(revision)
            if len(rows) == 1:  # the function may alter its documents, and no other group has this
                del by_key[member]
        return (group, marks.combined(listed, revisions), members, problem) if members else None

    def record_row(self, key: Any, record: Document) -> Encoded:
        row = super().record_row(key, record)
        if len(row.data) >= MAX_BYTES - 1024:  # the list of members is itself the reason
            row = super().record_row(key, enclose(record, {self.members_field: []}))
        return row

    def leftovers(self, keys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """A group is superseded if another one now has any of its members."""
        orphans: list[Any] = []
        superseded: list[Any] = []
        found = self.target.fetch(keys, None, [self.target.key, self.members_field])
        listed = [(self._key_of(doc), get_path(doc, self.members_field)) for doc, _ in found]
        groups = [(key, members) for key, members in listed if isinstance(members, list)]
        present = self.source.present([member for _, members in groups for member in members])
        for key, members in groups:
            moved = any(order_key(member) in present for member in members)
            (superseded if moved else orphans).append(key)
        return orphans, superseded


class GroupBuilder(Template):
    """Applies `unary_function` to each group of source documents, which come in key order.

    Parameters
    ----------
    source, target : Store
        A target document gets the grouping values, the members' keys under the plural of the
        source's key, and their newest `last_updated`.
    grouping_properties : list of str
        The fields, dotted or not, whose values the members share. Missing is the same as null.
    grouping_keys : list of str
        Another name for `grouping_properties`.
    query, projection, timeout, store_process_time, retry_failed, delete_orphans, **kwargs
        As for every `Template`.
    """

    def __init__(
        self,
        source: Store,
        target: Store,
        grouping_properties: Sequence[str] | None = None,
        query: Document | None = None,
        projection: list[str] | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = False,
        delete_orphans: bool = False,
        grouping_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        properties = grouping_properties or grouping_keys
        if not properties or (grouping_properties and grouping_keys):
            raise ConfigurationError(
                'give one of grouping_properties and grouping_keys, such as ["type"].'
            )
        self.source = source
        names = [properties] if isinstance(properties, str) else list(dict.fromkeys(properties))
        self.grouping_properties = self.grouping_keys = names
        settings = (query, projection, delete_orphans, timeout, store_process_time, retry_failed)
        super().__init__([source], target, *settings, **kwargs)

    def build_fingerprint(self) -> str:
        projection = sorted(self.projection or ())
        return fingerprint(self, {"projection": projection, "by": self.grouping_properties}).digest

    def build_lineage(self) -> Lineage:
        projection = self.projection and [*self.projection, *self.grouping_properties]
        source = Source(self.source, self.query, projection, self.compare_content)
        return ManyToOne(source, self.target, self.grouping_properties)

    def build_envelope(self, item: list[Document]) -> Document:
        source, target, properties = self.source, self.target, self.grouping_properties
        keys = [get_path(member, source.key) for member in item]
        if unlisted := getattr(item, "unlisted", None):
            keys = [key for key in keys if order_key(key) not in unlisted]
        # The target's `_id` is its own, so a grouping value under `_id` shows only in the key.
        envelope = {p: get_path(item[0], p) for p in properties if p.partition(".")[0] != "_id"}
        envelope[target.key] = _key_function(tuple(properties), target.key)(item[0])
        envelope[f"{source.key}s"] = keys
        if dates := [date for member in item if (date := date_of(source, member))]:
            envelope[target.last_updated_field] = max(dates)
        return envelope
