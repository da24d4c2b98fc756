"""The two values by which a mark says which version of a source document was read.

The *revision* (`rev`) is usually the document's `last_updated`, which an index can give. The
*digest* (`read`) covers all that the function is given of the document. A source that declares its
revisions supplies both.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import digest_of, reads_of
from prefect_builders.incremental.marks import Revision
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Page
from prefect_builders.stores.documents.paths import column, getter
from prefect_builders.stores.documents.timestamps import remainder, to_datetime
from prefect_builders.stores.documents.values import Document

SHARED_KEY = "#shared"
"""The revision of a key that several source documents have."""
declared_revision = "#{}".format
"""Return the revision of a document whose source declares one, given the `out` in its mark."""


class Revisions:
    """Computes the revisions and digests of one source's documents.

    Attributes
    ----------
    declared : bool
        Whether the source gives a revision that changes with every edit.
    hidden_fields : set of str
        The bookkeeping of the builder that wrote a document, unless the projection asks for it.
        The function is not given these fields, so they need not count in the digest.
    id_is_content : bool
        Whether `_id` is the key or is in the projection, and so counts like any other field.
    """

    def __init__(
        self, store: Store, projection: Sequence[str], compare_content: bool, ignores_date: bool
    ) -> None:
        self._store = store
        self._compare_content = compare_content
        self._ignores_date = ignores_date
        self._date_of = getter(store.last_updated_field)
        self.declared = store.declares_revisions

        paths = [*projection, store.key, store.last_updated_field]
        asked_for = {path.partition(".")[0] for path in paths} - {marks.FIELD}
        self.hidden_fields = marks.BOOKKEEPING - asked_for
        self.id_is_content = "_id" in [store.key.partition(".")[0], *projection]
        self._not_content = marks.NOT_CONTENT - {"_id"} if self.id_is_content else marks.NOT_CONTENT
        self._given_beside_content = sorted(self._not_content - self.hidden_fields)

    def of_document(self, document: Document) -> Revision:
        """Return one document's revision."""
        result = marks.result_of(document)
        if self.declared:
            return declared_revision(result)

        if self._ignores_date:  # The digest of an upstream result covers its date.
            return self._with_content(None, "", document)
        date = self._date_of(document)
        if date is None:
            return self._with_content(None, result, document)
        try:
            instant = to_datetime(date)
        except ValueError:
            return marks.combined("unreadable", date)
        below_milliseconds = remainder(date)
        time = [instant, below_milliseconds] if below_milliseconds else instant
        if self._compare_content:
            return self._with_content(time, result, document)
        if result or below_milliseconds:
            return marks.combined(time, result)
        return instant

    def _with_content(self, time: Any, result: str, document: Document) -> Revision:
        content = {name: value for name, value in document.items() if name not in self._not_content}
        content.pop(self._store.last_updated_field, None)
        return marks.combined(time, result, self._store.as_stored(content))

    def of_documents(self, documents: list[Document], has_marks: bool) -> list[Any]:
        """Return each document's revision. Usually the dates will do, which takes no loop."""
        if self.declared:
            return self._declared(documents)
        dates = column(documents, self._store.last_updated_field)
        if not has_marks and self.are_revisions(dates):
            return dates
        return list(map(self.of_document, documents))

    def _declared(self, documents: list[Document]) -> list[str]:
        return list(map(declared_revision, column(documents, marks.WRITTEN)))

    def are_revisions(self, dates: list[Any]) -> bool:
        """Return whether these dates of documents without marks serve as revisions unchanged.

        They do if all are naive datetimes in whole milliseconds, as MongoDB gives them.
        """
        if self._compare_content or set(map(type, dates)) != {datetime}:
            return False
        if any(map(attrgetter("tzinfo"), dates)):
            return False
        microseconds = set(map(attrgetter("microsecond"), dates))
        return all(count % 1000 == 0 for count in microseconds)

    def digests(self, page: Page, has_marks: bool, unreadable: bool) -> list[str]:
        """Return the digest of each document in the page."""
        if self.declared:
            return self._declared(page.documents)
        if not (has_marks or unreadable):
            return reads_of(page.encoded, self.id_is_content)
        return [
            self._digest(document, data, unreadable) for document, data in zip(*page, strict=True)
        ]

    def _digest(self, document: Document, data: bytes, unreadable: bool) -> str:
        if unreadable or self.id_is_content:
            digest = marks.content_digest(self._store.as_stored(document), self._not_content)
        else:
            digest = digest_of(data, document)
        beside = {name: document[name] for name in self._given_beside_content if name in document}
        if beside:
            digest += marks.IDS + marks.content_digest(beside, ())
        return digest


def has_bookkeeping(page: Page) -> bool:
    """Return whether a builder wrote any document in the page."""
    return not marks.BOOKKEEPING.isdisjoint(chain.from_iterable(page.documents))
