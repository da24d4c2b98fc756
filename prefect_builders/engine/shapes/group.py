"""The shape of a template whose item is a group of source documents."""

from __future__ import annotations

from dataclasses import dataclass

from prefect_builders.engine.shapes.shape import Shape
from prefect_builders.incremental.lineages.groups import Members, key_function, members_field
from prefect_builders.incremental.lineages.source import date_of
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.mirror import MEMBERS
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, order_key


@dataclass(frozen=True, kw_only=True)
class GroupShape(Shape):
    """One document, with the grouping values, the members' keys and the members' newest date."""

    source: Store
    properties: tuple[str, ...]

    def envelope(self, item: list[Document]) -> Document:
        first = item[0]
        envelope = {}
        for path in self.properties:
            # The target's `_id` is its own, so a grouping value under `_id` shows only in the key.
            if path != "_id" and not path.startswith("_id."):
                envelope[path] = get_path(first, path)
        key_of_group = key_function(self.properties, self.target.key)
        envelope[self.target.key] = key_of_group(first)
        field = MEMBERS if self.target.takes_bare_results else members_field(self.source)
        envelope[field] = self._member_keys(item)
        dates = [date_of(self.source, member) for member in item]
        if newest := max(filter(None, dates), default=None):
            envelope[self.target.last_updated_field] = newest
        return envelope

    def _member_keys(self, members: list[Document]) -> list[object]:
        keys = [get_path(member, self.source.key) for member in members]
        if isinstance(members, Members) and members.unlisted:
            return [key for key in keys if order_key(key) not in members.unlisted]
        return keys
