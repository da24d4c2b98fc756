"""Newer marks for documents that were built from other input, and came out the same.

Such a document is not written, so its own mark goes on naming the old input. The new mark goes in
`<target>._renewals`, under the document's key:

    {<key>: ..., "_build": {<the new mark>, "over": <the tag in the document's own mark>}}

A renewal counts only while the document has the tag in `over`. Every write gives a document another
tag, so no kill and no overlap can leave a renewal in force over other content.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import mark_of
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.values import Document, among, equality_key, order_key

SUFFIX = "_renewals"
_OVER = "over"


class Renewal(NamedTuple):
    """A new mark for the document with this key, whose own mark has the tag `over`."""

    key: Any
    over: str
    mark: Document


class Renewals:
    """The renewals of one target. `item_field` is where a document has the key of its item.

    To a login that may use only the target, the store is empty. That is safe, because a document's
    own mark stays true of the input that it names.
    """

    def __init__(self, target: Store, item_field: str) -> None:
        self.store = target.sibling(SUFFIX, target.key)
        self._item_field = item_field
        over = f"{marks.FIELD}.{_OVER}"
        self._indexed = [item_field, marks.REVISION, marks.READ, marks.TAG, over]
        self._is_prepared = False
        self._known_to_exist: bool | None = None

    def exists(self) -> bool:
        if self._known_to_exist is not None:
            return self._known_to_exist
        with suppress(StoreConfigurationError):
            return self.store.exists()
        return False

    @contextmanager
    def looked_for_once(self) -> Iterator[None]:
        """Ask only once whether the store exists, and if not, send it no query during the block.

        A store that another run makes meanwhile has no position in this run's checkpoint, so the
        next run compares everything.
        """
        self._known_to_exist = self.exists()
        try:
            yield
        finally:
            self._known_to_exist = None

    def rows(self, by_content: bool) -> Iterator[tuple[Any, Any, str, str]]:
        """Yield each renewal's item, revision, tag and `over`, in the order of the items.

        `by_content` gives `read` for the revision.
        """
        if self.exists():
            for items, revisions, reads, tags, overs in self.store.columns(self._indexed):
                yield from zip(items, reads if by_content else revisions, tags, overs, strict=True)

    def items(self, criteria: Document) -> list[Any]:
        """Return the items of the renewals that match, whether these are in force or not."""
        if self._known_to_exist is False:
            return []
        with suppress(StoreConfigurationError):
            found = self.store.query(criteria, [self._item_field])
            return [get_path(renewal, self._item_field) for renewal in found]
        return []

    def items_by_id(self, items: Iterable[Any]) -> dict[Any, Any]:
        """Return the item of each renewal that these items have, by its `_id`'s `order_key`."""
        found = {}
        for page in pages(items):
            for renewal in self.store.query(among(self._item_field, page), [self._item_field]):
                found[order_key(renewal.get("_id"))] = get_path(renewal, self._item_field)
        return found

    def encoded_marks(self, keys: Sequence[Any]) -> dict[Any, Document]:
        """Return the stored marks as `mark_of` reads them, by each key's `equality_key`."""
        with suppress(StoreConfigurationError):
            return {key: mark_of(data) for key, data in self.store.fetch_encoded(keys).items()}
        return {}

    def applied(self, found: Iterable[tuple[Any, Document]]) -> Iterator[tuple[Any, Document]]:
        """Yield the same items and documents, each document with the mark that is in force."""
        if self._known_to_exist is False:
            yield from found
            return
        for page in pages(found):
            keys = [get_path(document, self.store.key) for _, document in page]
            renewed = self._marks(keys)
            for key, (item, document) in zip(keys, page, strict=True):
                renewal = renewed.get(equality_key(key))
                if renewal and marks.tag_of(document):
                    document[marks.FIELD] = in_force(document[marks.FIELD], renewal)
                yield item, document

    def _marks(self, keys: Sequence[Any]) -> dict[Any, Document]:
        renewed = {}
        with suppress(StoreConfigurationError):
            for renewal, _ in self.store.fetch(keys):
                renewed[equality_key(get_path(renewal, self.store.key))] = renewal[marks.FIELD]
        return renewed

    def put(self, renewals: Sequence[Renewal], new: bool = False) -> None:
        """Store the renewals. `new` says that their keys probably have none yet."""
        if not renewals:
            return
        if not self._is_prepared:
            self.store.prepare(self._indexed)
            self.store.prepare([marks.LINKS], unique=False)
            self._is_prepared = True
        rows = []
        for key, over, mark in renewals:
            document: Document = {}
            set_path(document, self.store.key, key)
            document[marks.FIELD] = mark | {_OVER: over}
            rows.append(Encoded(key, to_bson(document, codec=self.store.codec)))
        self.store.put(rows, new=new)

    def forget(self, keys: Sequence[Any]) -> None:
        """Remove the renewals of documents that have been written or deleted."""
        with suppress(StoreConfigurationError):
            self.store.delete(keys)

    def clear(self, owner: str) -> None:
        """Remove all of one builder's renewals."""
        with suppress(StoreConfigurationError):
            self.store.remove_docs(marks.owned_by(owner))


def in_force(own: Document, renewed: Document | None) -> Document:
    """Return the mark that counts: the renewed one if it is bound to the document's own."""
    if not renewed or renewed.get(_OVER) != own.get("tag"):
        return own
    return {name: value for name, value in renewed.items() if name != _OVER}
