"""A `Source`, which has no query language, behind the interface of a `Store`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NoReturn

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.pages import grouper, pages
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_criteria,
    as_order,
    as_projection,
    check_window,
)
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import (
    Page,
    Unreadable,
    decoded_pages,
    in_pages,
    to_bson,
)
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.values import Document, equality_keys, order_key
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.local.matcher import matcher
from prefect_builders.stores.local.projection import projector, sort_key
from prefect_builders.stores.local.sqlite_indexes import lookups
from prefect_builders.stores.seams import Source, SourceRevision

_MARK = "_build"
_REVISION = "_build.out"
_LOGICAL_OPERATORS = ("$and", "$or", "$nor")


class SourceStore(Store):
    """Answers the engine's queries in Python, and asks the source for as little as it can.

    A query that names its keys fetches only those. A query that needs only keys and revisions
    fetches nothing. Any other query reads through the source.

    Each document carries a digest of its revision in `_build.out`, which is where a builder's
    document says which version it is. The user's function is never given `_build`.
    """

    def __init__(self, source: Source) -> None:
        self.wrapped = source
        super().__init__(source.key, source.last_updated_field)

    @property
    def name(self) -> str:
        return self.wrapped.name

    @property
    def identity(self) -> str:
        return self.wrapped.identity

    @property
    def shared(self) -> bool:
        return self.wrapped.shared

    @property
    def declares_revisions(self) -> bool:
        return True

    def connect(self, force_reset: bool = False) -> None:
        self.wrapped.connect()

    def close(self) -> None:
        self.wrapped.close()

    def exists(self) -> bool:
        return self.wrapped.exists()

    def feed(self) -> Feed | NoFeed:
        return self.wrapped.feed()

    def count(self, criteria: Criteria = None) -> int:
        found = self.query(criteria, [self.key]) if criteria else self.wrapped.all_keys()
        return sum(1 for _ in found)

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        check_window(skip, limit)
        criteria = as_criteria(criteria)
        projection = as_projection(properties)
        order = as_order(sort)

        documents: Iterator[Document]
        if (keys := self._keys_named_by(criteria)) is not None:
            documents = self._documents(pages(keys))
        elif order or self._needs_content(criteria, projection):
            key_pages = _growing_pages(self.wrapped.all_keys())
            documents = self._documents(key_pages)
        else:
            documents = self._stubs(self.wrapped.revisions())

        documents = filter(matcher(criteria), documents)
        if order:
            documents = sort_on_disk(documents, lambda document: sort_key(document, order))
        stop = skip + limit if limit else None
        return map(projector(projection), islice(documents, skip, stop))

    def scan(
        self, by: str, fields: Sequence[str], criteria: Criteria = None, *, few: bool = False
    ) -> Iterator[Document]:
        if criteria or by != self.key or not {self.key, _REVISION}.issuperset(fields):
            return super().scan(by, fields, criteria, few=few)
        return self._stubs(self._sorted_revisions())

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        # Every plan asks for one of these two, and neither needs any document.
        if criteria or list(fields) not in ([self.key], [self.key, _REVISION]):
            return super().columns(fields, criteria)
        if _REVISION not in fields:
            keys = sort_on_disk(self.wrapped.all_keys(), order_key)
            return ([page] for page in grouper(keys, limits.COLUMN_ROWS))
        return map(self._keys_and_digests, grouper(self._sorted_revisions(), limits.COLUMN_ROWS))

    def _sorted_revisions(self) -> Iterator[tuple[Any, SourceRevision]]:
        return sort_on_disk(self.wrapped.revisions(), key=lambda pair: order_key(pair[0]))

    def fetch_pages(
        self,
        keys: Sequence[Any],
        criteria: Criteria = None,
        properties: Sequence[str] | None = None,
    ) -> Iterator[Page]:
        if criteria or properties is not None:
            yield from super().fetch_pages(keys, criteria, properties)
            return
        wanted = set(equality_keys(keys))
        for page in self._fetched(pages(_distinct(keys))):
            yield self._with_exact_keys(page, wanted)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        found = self.query(criteria, paths)
        return _in_pages_until_unreadable((document, to_bson(document)) for document in found)

    def _keys_named_by(self, criteria: Document) -> list[Any] | None:
        """Return the keys outside which nothing matches, or None if the criteria list no keys."""
        wanted = dict(lookups(criteria))
        for field in [self.key, "_id"] if self._has_feed() else [self.key]:
            if field in wanted:
                return _distinct(wanted[field])
        for field, values in wanted.items():
            # Null also matches a document that lacks the field.
            keys = None if None in values else self.wrapped.keys_with(field, values)
            if keys is not None:
                return _distinct(keys)
        return None

    def _needs_content(self, criteria: Document, projection: Document | None) -> bool:
        """Return whether a query involves any field beside the key and the revision."""
        if projection is None or not all(projection.values()):
            return True
        paths = [*projection, *_paths_in(criteria)]
        return any(path != self.key and path.partition(".")[0] != _MARK for path in paths)

    def _has_feed(self) -> bool:
        return isinstance(self.feed(), Feed)

    @property
    def _seed(self) -> int:
        """A number that makes this source's digests differ from those of any other source.

        Two sources may both give a key the revision 1, although their documents differ.
        """
        return xxh3_64_intdigest(self.identity.encode())

    def _keys_and_digests(self, pairs: list[tuple[Any, SourceRevision]]) -> list[list[Any]]:
        """Return the keys, and for each the digest of its revision."""
        keys = [key for key, _ in pairs]
        revisions = [revision for _, revision in pairs]
        if set(map(type, revisions)) != {str}:
            for key, revision in pairs:
                self._check_revision(key, revision)
        return [keys, list(map(_digest, revisions, repeat(self._seed)))]

    def _stubs(self, pairs: Iterable[tuple[Any, SourceRevision]]) -> Iterator[Document]:
        """Yield documents that have only a key and a revision."""
        for page in _growing_pages(pairs):
            yield from map(self._stub, *self._keys_and_digests(page))

    def _stub(self, key: Any, digest: str) -> Document:
        document = {_MARK: {"out": digest}}
        set_path(document, self.key, key)
        return document

    def _check_revision(self, key: Any, revision: object) -> None:
        if not isinstance(revision, SourceRevision):
            raise StoreConfigurationError(
                f"source {self.name}: the revision of {key!r} is a {type(revision).__name__}. "
                "Give text, bytes, a number or a datetime."
            )

    def _documents(self, key_pages: Iterable[list[Any]]) -> Iterator[Document]:
        return chain.from_iterable(page.documents for page in self._fetched(key_pages))

    def _fetched(self, key_pages: Iterable[list[Any]]) -> Iterator[Page]:
        """Yield copies of the documents with their BSON.

        Raise `Unreadable` at the end if BSON cannot hold some.
        """
        unreadable: list[tuple[Document, str]] = []
        for keys in key_pages:
            yield from decoded_pages(self._encoded(keys, unreadable))
        if unreadable:
            raise Unreadable(unreadable)

    def _encoded(self, keys: list[Any], unreadable: list[tuple[Document, str]]) -> Iterator[bytes]:
        """Yield the BSON of the documents with their marks, or add them to `unreadable`."""
        has_feed = self._has_feed()
        seed = self._seed
        for revision, given in self.wrapped.fetch_documents(keys):
            key = self._key_of(given)
            if type(revision) is not str:
                self._check_revision(key, revision)
            digest = _digest(revision, seed)
            marked = {**given, _MARK: {"out": digest}}
            if has_feed:
                self._give_id(marked, key)
            try:
                data = to_bson(marked)
            except InvalidDocument as error:
                reason = f"{self.name} cannot give its document: {error}"
                unreadable.append((self._stub(key, digest), reason))
            else:
                yield data

    def _key_of(self, document: Document) -> Any:
        key = get_path(document, self.key)
        if key is None:
            raise StoreConfigurationError(
                f"source {self.name}: fetch_documents gave a document with no key field "
                f"{self.key!r} (its fields: {', '.join(document)}). Put the key into each document."
            )
        return key

    def _give_id(self, document: Document, key: Any) -> None:
        """Make the key the document's `_id`, by which the engine follows a feed."""
        if order_key(document.setdefault("_id", key)) != order_key(key):
            raise StoreConfigurationError(
                f"source {self.name} has a feed, and its document {key!r} has an _id that is not "
                'its key. Leave _id out of the documents, or set key = "_id".'
            )

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        return False

    def update(self, docs: Any, key: str | Sequence[str] | None = None) -> None:
        self._refuse_to_write()

    def remove_docs(self, criteria: Document) -> None:
        self._refuse_to_write()

    def check_as_target(self) -> None:
        self._refuse_to_write()

    def _refuse_to_write(self) -> NoReturn:
        raise StoreConfigurationError(
            f"{self.name} is a Source, which can only be read. The target must be a store or sink."
        )


def _in_pages_until_unreadable(found: Iterable[tuple[Document, bytes]]) -> Iterator[Page]:
    """Gather documents into pages. An `Unreadable` waits until the last page has been given."""
    errors: list[Unreadable] = []

    def readable() -> Iterator[tuple[Document, bytes]]:
        try:
            yield from found
        except Unreadable as error:
            errors.append(error)

    yield from in_pages(readable())
    if errors:
        raise errors[0]


def _digest(revision: SourceRevision, seed: int) -> str:
    return xxh3_64_hexdigest(repr(revision).encode(), seed)


def _distinct(keys: Iterable[Any]) -> list[Any]:
    listed = list(keys)
    return list(dict(zip(equality_keys(listed), listed, strict=True)).values())


def _paths_in(criteria: Document) -> Iterator[str]:
    """Yield the paths that criteria test, and any operator, such as `$expr`, that may test more."""
    for name, condition in criteria.items():
        if name in _LOGICAL_OPERATORS:
            for inner in condition:
                yield from _paths_in(inner)
        else:
            yield name


def _growing_pages(entries: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield pages that start with one entry, since many queries want only their first match."""
    size = 1
    remaining = iter(entries)
    while page := list(islice(remaining, size)):
        yield page
        size = min(2 * size, limits.KEYS_PER_PAGE)
