"""The marks of the items for which the function returned `SKIP`.

Such an item has no document to carry its mark. A placeholder in `<target>._skipped` does, under the
item's key, so the item is planned like any other:

    {<key>: ..., "_build": {<the mark>, "of": 0}}

The store is made when the first item is skipped. Until then, a run only asks whether it exists.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import set_path
from prefect_builders.stores.documents.values import Document

SUFFIX = "_skipped"


class Skips:
    """The placeholders of one target. To a login that may not read them, there are none."""

    def __init__(self, target: Store) -> None:
        self.store = target.sibling(SUFFIX, target.key)
        self._indexed = [target.key, marks.REVISION, marks.READ, marks.TAG]
        self._exists: bool | None = None
        self._is_prepared = False

    def exists(self) -> bool:
        """Return whether the store existed when this was first asked, or at `look_again`."""
        if self._exists is None:
            found = False
            with suppress(StoreConfigurationError):
                found = self.store.exists()
            self._exists = found
        return self._exists

    def look_again(self) -> None:
        """Allow for a store that workers have made meanwhile."""
        if not self._exists:
            self._exists = None

    def rows(self, by_content: bool) -> Iterator[tuple[Any, Any, str]]:
        """Yield each key, revision and tag, in key order. `by_content` gives `read` instead."""
        for keys, revisions, reads, tags in self.store.columns(self._indexed):
            rows = zip(keys, reads if by_content else revisions, tags, strict=True)
            yield from (row for row in rows if row[0] is not None)

    def placeholder(self, key: Any, mark: Document) -> Encoded:
        """Return the row that records a skipped item."""
        document: Document = {}
        set_path(document, self.store.key, key)
        document[marks.FIELD] = mark | {"of": 0}
        return Encoded(key, to_bson(document, codec=self.store.codec))

    def put(self, placeholders: Sequence[Encoded], new: bool) -> None:
        """Store the placeholders. `new` says that their keys probably have none yet."""
        if not self._is_prepared:
            self.store.prepare(self._indexed)
            self.store.prepare([marks.LINKS], unique=False)
            self._is_prepared = True
            self._exists = True
        self.store.put(placeholders, new=new)

    def forget(self, keys: Sequence[Any]) -> None:
        """Remove the placeholders of items that have a document now, or have gone."""
        if keys and self.exists():
            self.store.delete(keys)
