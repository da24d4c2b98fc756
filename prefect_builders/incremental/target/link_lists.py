"""The store of a target's link lists, `<target>._links`. `changes/links.py` says what they are.

    _id          the name of the list, which is a digest of its links
    format       1
    _build.from  links, and names of other lists, as in a mark

A list never changes, so all marks and builders share it. It is written before any mark that names
it, and removed once none does. A removal can race with another run's new mark. But runs follow the
store's change feed, so the next one sees that a list is missing, and writes it again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.links import Link, LinkList, lists_in, names_in
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import grouper, pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_links"
KEY = "_id"


class LinkLists:
    """The link lists of one target. To a login that may not read them, there are none."""

    def __init__(self, target: Store) -> None:
        self.store = target.sibling(SUFFIX, KEY)
        self._is_prepared = False

    def exists(self) -> bool:
        with suppress(StoreConfigurationError):
            return self.store.exists()
        return False

    def absent(self, names: Sequence[str]) -> set[str]:
        """Return the names, among these, that the store lacks."""
        return set(names) - {found[KEY] for found, _ in self.store.fetch(names, None, [KEY])}

    def lacking(self, stamps: Iterable[Document]) -> dict[str, LinkList]:
        """Return the lists that these stamps need and the store lacks, by name."""
        needed = lists_in(stamps)
        return {name: needed[name] for name in self.absent(list(needed))}

    def save(self, stamps: Iterable[Document]) -> None:
        """Write the lists that these stamps need. Call it before their marks are written."""
        for some in grouper(self.lacking(stamps).items(), limits.LINK_LISTS_PER_WRITE):
            if not self._is_prepared:
                self.store.prepare([KEY])
                self.store.prepare([marks.LINKS], unique=False)
                self._is_prepared = True
            documents = [
                {KEY: name, "format": FORMAT, marks.FIELD: {"from": each.links}}
                for name, each in some
            ]
            self.store.put(list(map(self.store.encode, documents)))

    def holding(self, links: Sequence[Link]) -> Iterator[list[str]]:
        """Yield pages of the names of the lists that hold any of the links, at any depth."""
        with suppress(StoreConfigurationError):
            found = self.store.query({marks.LINKS: {"$in": list(links)}}, [KEY, "format"])
            for names in pages(checked(each, self.store.name, FORMAT)[KEY] for each in found):
                yield names
                yield from self.holding(names)

    def remove_unused(
        self, names: Iterable[str] | None, stores_with_marks: Sequence[Store]
    ) -> None:
        """Remove these lists and those inside them, unless they are in use. None means all."""
        with closing(Spool[str]()) as candidates:
            if names is None:
                names = (found[KEY] for found in self.store.query(None, [KEY]))
            for name in names:
                candidates.add(name)
            for page in pages(candidates):
                self._remove_unused(set(page), stores_with_marks)

    def _remove_unused(self, names: set[str], stores_with_marks: Sequence[Store]) -> None:
        for store in [*stores_with_marks, self.store]:
            names = _not_named_in(store, names)
        unused = list(names)
        inside = _names_in(found for found, _ in self.store.fetch(unused))
        self.store.delete(unused)
        for page in pages(inside):
            self._remove_unused(set(page), stores_with_marks)


def _not_named_in(store: Store, names: set[str]) -> set[str]:
    """Return the names that no mark or list of this store has.

    A million marks may name one list. So each query stops early, and the next leaves out the names
    that it has found.
    """
    while names:
        found = store.query({marks.LINKS: {"$in": list(names)}}, [marks.LINKS], limit=len(names))
        used = names & _names_in(found)
        if not used:
            break
        names = names - used
    return names


def _names_in(documents: Iterable[Document]) -> set[str]:
    return {name for document in documents for name in names_in(get_path(document, marks.LINKS))}
