"""The generations of a MongoDB collection.

A rename that replaces the live collection is atomic, but destroys that collection. MongoDB cannot
exchange two names, so the live collection is copied beforehand if it is to be kept.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import Generations, generation_name, numbers_among
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.current import plain
from prefect_builders.stores.mongo.errors import DUPLICATE_KEY, UNAUTHORIZED, raise_if_transient
from prefect_builders.stores.mongo.feed import Opener
from prefect_builders.stores.mongo.layout import Layout, has_marks, is_ours
from prefect_builders.stores.mongo.pinned import can_pin

NAMESPACE_NOT_FOUND = 26
_HASH_OF_ID = {"$toHashedIndexKey": "$_id"}


@dataclass(frozen=True)
class MongoGenerations(Generations[Store]):
    """The generations of the collection that `using` gives. `opener` makes the store for one."""

    using: Opener
    connected: Callable[[], Connection]
    opener: Callable[[int], Store]

    def check(self) -> None:
        with self.using() as live:
            connection = self.connected()
            reason = Layout(live, connection).obstacle() or _why_no_swap(live)
            if connection.decrypts:
                reason = "its client encrypts fields by the name of their collection"
            if reason:
                raise StoreConfigurationError(
                    f"{live.full_name} cannot have releases, because {reason}. Run without staging."
                )

    def numbers(self) -> list[int]:
        with self.using() as live:
            return numbers_among(names_beside(live), live.name)

    def open(self, number: int) -> Store:
        return self.opener(number)

    def create(self, number: int, *, empty: bool) -> None:
        with self.using() as live:
            layout = Layout(live, self.connected())
            # The build makes its own indexes in an empty one, at the time that suits it best.
            indexes = [index for index in layout.indexes if not (empty and is_ours(index))]
            _make(_generation(live, number), layout, indexes, empty)

    def match_live(self, number: int) -> list[str]:
        with self.using() as live:
            connection = self.connected()
            generation = Layout(_generation(live, number), connection)
            return generation.catch_up_with(Layout(live, connection))

    def keep_live(self, number: int) -> None:
        with self.using() as live:
            layout = Layout(live, self.connected())
            # Readers have no use for the indexes of the marks, and a run makes them again.
            indexes = [index for index in layout.indexes if not has_marks(index)]
            if layout.exists:
                _make(_generation(live, number), layout, indexes, empty=False)

    def swap(self, incoming: int, outgoing: int) -> None:
        with self.using() as live:
            _rename_if_present(_generation(live, incoming), live.name)

    def drop(self, number: int) -> None:
        with self.using() as live:
            _generation(live, number).drop()


def names_beside(collection: Collection[Document]) -> list[str]:
    """Return the names of a collection's generations and side stores."""
    pattern = "^" + re.escape(f"{collection.name}._")
    return collection.database.list_collection_names(
        filter={"name": {"$regex": pattern}}, authorizedCollections=True
    )


def _generation(live: Collection[Document], number: int) -> Collection[Document]:
    name = generation_name(live.name, number)
    return live.database.get_collection(name, live.codec_options, write_concern=live.write_concern)


def _make(new: Collection[Document], like: Layout, indexes: list[Document], empty: bool) -> None:
    """Make a collection like another, with these of its indexes."""
    layout = like.create(new, indexes)
    try:
        if like.exists and not empty:
            _copy_documents(like, new.name)
        layout.add_indexes(indexes)
    except OperationFailure as error:
        if error.code != DUPLICATE_KEY:
            raise
        # The copy is not of one moment, so it may have a unique value in its old and its new place.
        message = f"{like.collection.full_name} was written to while it was copied. Try again."
        raise StoreUnavailable(message) from None


def _copy_documents(source: Layout, new_name: str) -> None:
    """Have the server insert all of a collection's documents into another.

    The server gives each command one thread, so a large collection is copied in two halves at once.
    """
    if source.collection.estimated_document_count() <= limits.COPIED_IN_ONE_PART:
        _copy_part(source, new_name, {})
        return
    first, second = ({"$expr": {side: [_HASH_OF_ID, 0]}} for side in ("$lt", "$gte"))
    with ThreadPoolExecutor(1) as thread:
        first_half = thread.submit(_copy_part, source, new_name, first)
        _copy_part(source, new_name, second)
        first_half.result()


def _copy_part(source: Layout, new_name: str, criteria: Document) -> None:
    pipeline = [{"$match": criteria}, {"$merge": {"into": new_name, "whenMatched": "fail"}}]
    if source.validation:  # Documents may be older than the validator.
        try:
            source.collection.aggregate(pipeline, bypassDocumentValidation=True)
            return
        except OperationFailure as error:
            if error.code != UNAUTHORIZED:
                raise
    source.collection.aggregate(pipeline)


def _rename_if_present(collection: Collection[Document], new_name: str) -> None:
    try:
        plain(collection).rename(new_name, dropTarget=True)
    except OperationFailure as error:
        if error.code != NAMESPACE_NOT_FOUND:
            raise


def _why_no_swap(live: Collection[Document]) -> str:
    """Try the commands on a collection that is not there. The server checks the login first."""
    missing = f"{live.name}._missing_{secrets.token_hex(4)}"
    try:
        _rename_if_present(live.database[missing], f"{missing}_too")
    except OperationFailure as error:
        raise_if_transient(error)
        if error.code == UNAUTHORIZED:
            return "the login may not rename collections, which the readWrite role allows"
        return f"its server refuses to rename collections, with error {error.code}"
    if not can_pin(live.database[missing]):
        return "that takes MongoDB 6.0 or later, and a client that is not held to the Stable API"
    return ""
