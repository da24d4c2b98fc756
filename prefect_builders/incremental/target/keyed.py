"""A builder's documents in its target, known by the keys of their items."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, dropwhile, product
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.links import Link
from prefect_builders.incremental.encoded import with_digest
from prefect_builders.incremental.failures import Failure, FailureLog
from prefect_builders.incremental.lineages.source import date_of
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.streams import same_key, side_by_side, with_twins
from prefect_builders.incremental.target.confirmations import Confirmations
from prefect_builders.incremental.target.link_lists import LinkLists
from prefect_builders.incremental.target.renewals import Renewals
from prefect_builders.incremental.target.skips import Skips
from prefect_builders.skip import SKIP
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.encoding import MAX_BYTES, Encoded, Refused, to_bson
from prefect_builders.stores.documents.paths import get_path, getter
from prefect_builders.stores.documents.values import Document, order_key

DUPLICATED = "duplicated"
"""The tag given to a key that the target has more than once."""
_revision_of = getter(marks.REVISION)
_read_of = getter(marks.READ)

Built = tuple[Any, Any, str]
"""A key that the target has, with its stored revision and tag. A missing tag is empty."""
StoredReads = dict[Any, Any]
"""The `read` in the marks of some items, by the `order_key` of each."""
NewMark = Callable[[Any, Document], Document | None]
"""Given an item's key and one of its documents, the mark to give that, or None to leave it."""


@dataclass(slots=True)
class Output:
    """The documents of one item, ready to be written."""

    key: Any
    rows: Sequence[Encoded]
    new: bool
    repairs: bool
    """Whether a document without a mark, under one of its keys, is known to have been its own."""
    documents: Sequence[Document] = ()
    """The rows as dicts, if the builder writes them in a way of its own."""
    placeholder: bool = False
    """Whether the row only says that the item has no documents."""

    @property
    def has_documents(self) -> bool:
        return bool(self.rows) and not self.placeholder


class Target:
    """A target with one document for each item, under the item's key.

    Attributes
    ----------
    name : str
        What to call it in a message.
    owner : str
        The builder's id in the tags, once that is known.
    replaced : set of str
        The ids of the builders whose documents it is about to take over.
    shared : bool
        Whether other builders are known to write the target too.
    renewals, confirmations
        The newer marks and tags of documents that came out the same, and so were not written.
    link_lists, skips
        The links that are too many for the marks, and the marks of items without a document.
    """

    keyed_by_item = True

    def __init__(self, store: Any) -> None:
        self.store = as_store(store)
        self.name = self.store.name
        self.owner = ""
        self.shared = False
        self.replaced: set[str] = set()
        self.key_of = getter(store.key)
        self.renewals = Renewals(self.store, self.item_field)
        self.confirmations = Confirmations(self.store)
        self.link_lists = LinkLists(self.store)
        self.skips = Skips(self.store)

    @property
    def owners(self) -> tuple[str, ...]:
        return self.owner, *self.replaced

    def prepare(self, by_content: bool = False) -> None:
        """Make the indexes that writing needs, and one that covers `built(by_content)`."""
        self.store.prepare(
            [self.store.key, marks.READ if by_content else marks.REVISION, marks.TAG]
        )

    def prepare_to_follow(self) -> None:
        """Make the index that `linked` needs."""
        for store in self.stores():
            if store.exists():
                store.prepare([marks.LINKS], unique=False)

    def close(self) -> None:
        """Close the stores that it opened beside the target."""
        self.renewals.store.close()
        self.confirmations.store.close()
        self.link_lists.store.close()
        self.skips.store.close()

    # Reading

    def built(self, by_content: bool = False) -> Iterator[Built]:
        """Yield what the target holds, in key order. `by_content` gives `read` for the revision."""
        revision = marks.READ if by_content else marks.REVISION
        rows = (
            zip(keys, revisions, [tag or "" for tag in tags], strict=True)
            for keys, revisions, tags in self.store.columns([self.store.key, revision, marks.TAG])
        )
        keyed = (dropwhile(lambda row: row[0] is None, page) for page in rows)  # they come first
        own_marks = with_twins(keyed, lambda twins: [(twins[0][0], None, DUPLICATED)])
        if self.skips.exists():
            own_marks = _with_skipped(own_marks, self.skips.rows(by_content))
        renewals = self.renewals.rows(by_content)
        first = next(renewals, None)
        if first is None:  # the usual case, which then costs nothing for each row
            return own_marks
        return self._renewed(own_marks, chain([first], renewals))

    def _renewed(
        self, rows: Iterator[Built], renewals: Iterator[tuple[Any, Any, str, str]]
    ) -> Iterator[Built]:
        for row, renewal in side_by_side(rows, renewals):
            if row and renewal and renewal[3] == row[2]:
                yield renewal[:3]
            elif row:
                yield row

    def built_for(self, keys: Sequence[Any], reads: StoredReads | None = None) -> Iterator[Built]:
        """Yield what `built` has for these keys, in any order. `reads` may be told more of them."""
        rows: dict[Any, Built] = {}
        fields = [marks.REVISION, marks.READ, marks.TAG, marks.OUTPUTS]
        for key, document in self.renewed_documents(keys, fields):
            sort_key = order_key(key)
            row = key, _revision_of(document), marks.tag_of(document)
            if reads is not None:
                reads[sort_key] = _read_of(document)
            if earlier := rows.get(sort_key):
                is_twin = not marks.is_placeholder(document)
                row = (key, None, DUPLICATED) if is_twin else _cut_short(earlier)
            rows[sort_key] = row
        return iter(rows.values())

    def documents(
        self, keys: Sequence[Any], fields: Sequence[str] | None = None
    ) -> Iterator[tuple[Any, Document]]:
        """Yield the items' documents, each with its item's key.

        They are whole unless given `fields`.

        The placeholders of skipped items come last.
        """
        for store in self.stores():
            yield from ((self.key_of(doc), doc) for doc, _ in store.fetch(keys, None, fields))

    def renewed_documents(
        self, keys: Sequence[Any], fields: Sequence[str] | None = None
    ) -> Iterator[tuple[Any, Document]]:
        """Yield what `documents` does, but with the marks in force. `fields` must have the tag."""
        return self.renewals.applied(self.documents(keys, fields))

    @property
    def item_field(self) -> str:
        """The field in which a document has the key of its item."""
        return self._indexed()[0]

    def item_of(self, document: Document) -> Any:
        """Return the key of the item that a document belongs to."""
        return get_path(document, self._indexed()[0])

    def linked(self, links: list[Link], through_lists: bool = True) -> Iterator[Any]:
        """Yield the keys of the items whose marks have any of these links. Some may come twice."""
        yield from self._naming(links)
        if through_lists:
            for names in self.link_lists.holding(links):
                yield from self._naming(list(names))

    def _naming(self, links: list[Link]) -> Iterator[Any]:
        for store in self.stores() if links else ():
            found = store.query({marks.LINKS: {"$in": links}}, [self._indexed()[0], marks.TAG])
            ours = (doc for doc in found if marks.owner_of(doc) == self.owner)
            yield from (key for key in map(self.item_of, ours) if key is not None)
        if links:
            yield from self.renewals.items(
                {marks.LINKS: {"$in": links}, **marks.owned_by(self.owner)}
            )

    def items_of(self, owner: str, state: str = "") -> Iterator[Any]:
        """Yield the keys of a builder's items, which may be written meanwhile.

        Some may come twice.
        """
        with closing(Spool[Any]()) as keys:
            for store in self.stores():
                for document in store.query(marks.owned_by(owner, state), [self._indexed()[0]]):
                    keys.add(self.item_of(document))
            yield from (key for key in keys if key is not None)

    def some_items(self) -> list[Any]:
        """Return the keys of a few of the builder's items."""
        found = self.store.query(marks.owned_by(self.owner), [self._indexed()[0]], limit=3)
        return [key for key in map(self.item_of, found) if key is not None]

    def keys_of_ids(self, store: Store, ids: list[Any]) -> Iterator[Any]:
        """Yield the keys of the items that these documents, in one of `stores`, belong to."""
        return map(self.item_of, store.by_id(ids, None, [self._indexed()[0]]))

    def tags(self, keys: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        """Yield the tag of each document under these keys."""
        return ((key, marks.tag_of(found)) for key, found in self.documents(keys, [marks.TAG]))

    def stores(self) -> list[Store]:
        """Return the stores that hold marks."""
        return [self.store, self.skips.store] if self.skips.exists() else [self.store]

    def all_tags(self) -> set[Tag]:
        """Return the tags of every builder's documents."""
        texts = {
            tag
            for store in self.stores()
            for page in store.columns(self._indexed())
            for tag in set(page[2])
        }
        return {marks.parse_tag(text) for text in texts if text}

    def _indexed(self) -> list[str]:
        return [self.store.key, marks.REVISION, marks.TAG]

    def has_unreachable(self) -> bool:
        """Say whether a document of this builder lacks the key, as after the key field changed."""
        criteria = {self.store.key: None, **marks.owned_by(self.owner)}
        return self.store.query_one(criteria, [marks.TAG]) is not None

    def unmarked(self, keys: Sequence[Any]) -> Iterator[tuple[Any, bool, datetime | None, bool]]:
        """Yield each untagged document's key and date, and whether it is maggma's or failed.

        The order is: key, built by maggma, date, failed.
        """
        fields = [self.store.key, self.store.last_updated_field, *marks.STATE_FIELDS]
        for doc, _ in self.store.fetch(keys, None, fields):
            if not marks.tag_of(doc):
                date = date_of(self.store, doc)
                yield self.key_of(doc), "_bt" in doc, date, marks.is_failure(doc)

    def failure_records(self) -> Iterator[Failure]:
        """Yield the builder's failure records, in key order."""
        store = self.store if self.keyed_by_item else self.stores()[-1]
        criteria = marks.owned_by(self.owner, State.FAILED)
        by = self._indexed()[0]
        for record in store.scan(by, [marks.FIELD], criteria):
            mark = record[marks.FIELD]
            yield Failure(get_path(record, by), mark["error"], mark.get("traceback", ""))

    # Writing

    def documents_for(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        """Return the documents to write for what `process_item` returned."""
        if processed is None or processed is SKIP:
            return []
        if not (isinstance(processed, dict) and same_key(self.key_of(processed), key)):
            raise InvalidDocument(
                f"process_item must return a dict with the item's own {self.store.key}. "
                "For other keys, or several documents, use FlatMapBuilder."
            )
        document = dict(processed)
        document[marks.FIELD] = mark
        return [document]

    def rows_for(self, key: Any, processed: Any, mark: Document) -> list[Encoded]:
        """The same documents, encoded, each with the digest of its content in its mark."""
        rows = []
        for document in self.documents_for(key, processed, mark):
            rows.append(with_digest(self.store, document))
        return rows

    def placeholder(self, key: Any, mark: Document, is_skipped: bool) -> Encoded | None:
        """Return a row that records an item with no documents.

        One that was only dropped has none.
        """
        return self.skips.placeholder(key, mark) if is_skipped else None

    def in_the_way(
        self, outputs: Sequence[Output], take_over: bool, log: FailureLog, tag: Tag
    ) -> dict[int, str]:
        """Return why some outputs must not be written, by index.

        There are none here, because the planner has checked their keys.
        """
        return {}

    def tidy(self, written: Sequence[Output]) -> None:
        """After a write, remove what the items had before and no longer have."""
        if dropped := [output.key for output in written if not (output.rows or output.new)]:
            self.delete(dropped)
        if skipped := [output for output in written if output.placeholder]:
            earlier = [output.key for output in skipped if not output.new]
            self.skips.put([output.rows[0] for output in skipped], new=not earlier)
            # Most had no document before either, and a sink should not be told to delete those.
            found = self.store.fetch(earlier, None, [self.store.key])
            self._delete_documents([self.key_of(document) for document, _ in found])
        self.skips.forget([each.key for each in written if not (each.placeholder or each.new)])

    def lacking_a_result(self, keys: Sequence[Any]) -> list[Any]:
        """Return the keys for which a failure record would not replace a good result."""
        found = self.documents(keys, marks.STATE_FIELDS)
        good = {order_key(key) for key, document in found if not marks.is_failure(document)}
        return [key for key in keys if order_key(key) not in good]

    def admits(self, failure_record: Document) -> bool:
        """Return whether the store's validator, if it has one, accepts a failure record."""
        try:
            if self.store.validator is not None:
                self.store.encode(failure_record)
        except InvalidDocument:
            return False
        return True

    def put_failure_records(self, records: Sequence[Document]) -> None:
        """Write those that the store accepts, so that its validator holds for every document."""
        rows = [
            Encoded(self.key_of(record), to_bson(record, codec=self.store.codec))
            for record in filter(self.admits, records)
        ]
        with suppress(Refused):  # the failure log has them all the same
            self.store.put([row for row in rows if len(row.data) < MAX_BYTES - 1024])

    def restore_marks(self, documents: Sequence[Document]) -> None:
        """Mend the marks that the builder's own `update_targets` left out, or made untrue."""
        meant = {order_key(self.key_of(doc)): doc[marks.FIELD] for doc in documents}

        def true_mark(key: Any, stored: Document) -> Document | None:
            mark: Document = meant[order_key(key)]
            stored = self.store.as_stored(stored)
            if marks.tag_of(stored) == mark["tag"] and marks.is_as_written(stored):
                return None
            return mark | {"kept": marks.content_digest(stored)} if "kept" in mark else mark

        self._rewrite_keys(self.store, list(map(self.key_of, documents)), true_mark)

    def rewrite_marks(self, keys: Sequence[Any], new_mark: NewMark) -> None:
        """Change the marks of the items' documents, and nothing else in them."""
        for store in self.stores():
            self._rewrite_keys(store, keys, new_mark)

    def _rewrite_keys(self, store: Store, keys: Sequence[Any], new_mark: NewMark) -> None:
        found = ((self.key_of(doc), doc) for doc, _ in store.fetch(keys))
        self._rewrite(store, found, new_mark)

    def _rewrite(
        self, store: Store, found: Iterator[tuple[Any, Document]], new_mark: NewMark
    ) -> None:
        rows: list[Encoded] = []
        size = 0
        for key, document in found:
            if mark := new_mark(key, document):
                data = to_bson(document | {marks.FIELD: mark}, codec=store.codec)
                rows.append(Encoded(self.key_of(document), data))
                if (size := size + len(rows[-1].data)) > limits.BATCH_BYTES:
                    store.put(rows)
                    rows = []
                    size = 0
        store.put(rows)

    def delete(self, keys: Sequence[Any]) -> None:
        self._delete_documents(keys)
        self.skips.forget(keys)

    def _delete_documents(self, keys: Sequence[Any]) -> None:
        self.store.delete(keys)
        self.renewals.forget(keys)

    def clear(self) -> None:
        """Delete all of this builder's documents."""
        for store, owner in product(self.stores(), self.owners):
            store.remove_docs(marks.owned_by(owner))
        for owner in self.owners:
            self.renewals.clear(owner)
            self.confirmations.clear(owner)

    def may_collide(self, keys: Iterator[Any]) -> bool:
        """Say whether the outputs of these newly built items can have replaced others."""
        return False

    def overwritten(self, keys: Sequence[Any]) -> list[Any]:
        """Return the items, of those just built, that have lost a document to another item."""
        return []


def _with_skipped(documents: Iterator[Built], skipped: Iterator[Built]) -> Iterator[Built]:
    """Merge the rows of the documents and of the placeholders. Both are in key order."""
    for document, placeholder in side_by_side(documents, skipped):
        if document and placeholder:
            yield _cut_short(document)
        elif row := document or placeholder:
            yield row


def _cut_short(document: Built) -> Built:
    """Return the row of an item that has both a document and a placeholder, and so is stale.

    A document without a mark never was the item's, so it must not pass for one that needs repair.
    """
    key, _, tag = document
    return key, None, tag or DUPLICATED
