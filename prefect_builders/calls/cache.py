"""The function's results, by input and by version of the builder, in a store beside the target.

Format 1 has one document for each result: `format`, `owner`, `run`, `at`, and the `result` as BSON.
Its key, `entry`, is a digest of the owner, the fingerprint and the input. A result that
expires has that moment in `expires`, both in the document and beside the result.
One that was made with `@cached` helpers also has the fields that `helpers/uses.py` describes.
The results of `@cached` helpers lie here too; `helpers/entries.py` describes them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.calls.function import Input
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import present
from prefect_builders.incremental.definition import IncrementalDefinition
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.pages import grouper, pages
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Encoded, Refused, from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_cache"
KEY = "entry"
_ENTRY_BYTES = 16


def cache_store(target: Store) -> Store:
    """Open the store that holds the cache of a target's builders."""
    return target.sibling(SUFFIX, KEY)


def copy_entries(store: Store, keys: Iterable[tuple[str, str]], changes: Document) -> None:
    """Copy each entry that exists from its old key to its new one, with some fields changed."""
    for page in grouper(keys, limits.CACHE_PAGE):
        new_keys = dict(page)
        rows = []
        for document, _ in store.fetch(list(new_keys)):
            copy = {**checked(document, "the cache", FORMAT), **changes}
            copy[KEY] = new_keys[document[KEY]]
            copy.pop("_id", None)
            rows.append(store.encode(copy))
        if rows:
            store.put(rows)


def with_expiry(packed: bytes, expires: datetime) -> bytes:
    """Return a packed result with the moment at which it expires."""
    return to_bson(from_bson(packed) | {"expires": expires})


def expiry_of(packed: bytes) -> datetime | None:
    return from_bson(packed).get("expires")


class _Unsaved(NamedTuple):
    """A packed result, and the row that is to store it."""

    packed: bytes
    row: Encoded


class Cache:
    """One builder's cached results, each under an *entry*, which is a digest of its input.

    `tag` names the builder, its version and the run. With `afresh`, as in a full rebuild, results
    that earlier runs have cached are ignored.

    Inputs and results are held in the default codec, whatever the codecs of the builder's stores.
    One thread may `save` while another reads and adds.
    """

    def __init__(
        self, store: Store, definition: IncrementalDefinition, tag: Tag, afresh: bool
    ) -> None:
        self.store = store
        self._tag = tag
        self._afresh = afresh
        self._item_codec = definition.sources[0].codec
        self._answer_codecs = {
            name: as_store(lookup.store).codec for name, lookup in definition.lookups.items()
        }
        self._result_codec = definition.target.codec
        self._has_met_expired = False
        self._unsaved: dict[str, _Unsaved] = {}

    def entry_for(self, given: Input, fingerprint: str = "") -> tuple[str, Input]:
        """Return the input's entry, and a copy of the input that has been through BSON.

        The function is given that copy, so it sees nothing that the entry does not cover.
        With a `fingerprint`, the entry is that of another version of the builder.
        """
        item = recoded(given.item, self._item_codec, CODEC)
        answers = {
            name: recoded(answer, self._answer_codecs[name], CODEC)
            for name, answer in sorted(given.answers.items())
        }
        data = to_bson({"item": item, "answers": answers})
        version = f"{self._tag.owner}:{fingerprint or self._tag.fingerprint}:".encode()
        entry = hashlib.blake2b(version + data, digest_size=_ENTRY_BYTES).hexdigest()

        digested = from_bson(data)
        item = recoded(digested["item"], CODEC, self._item_codec)
        answers = {
            name: recoded(answer, CODEC, self._answer_codecs[name])
            for name, answer in digested["answers"].items()
        }
        return entry, Input(item, answers)

    def pack(self, result: Any) -> bytes:
        """Encode a result of the function, with the conversions that the target would make."""
        return to_bson({"result": recoded(result, self._result_codec, CODEC)})

    def unpack(self, packed: bytes) -> Any:
        return recoded(from_bson(packed)["result"], CODEC, self._result_codec)

    def results(self, entries: Sequence[str]) -> dict[str, bytes]:
        """Return the packed result of each of these entries that the cache has."""
        # The unsaved ones come first, as `save` may be moving them to the store meanwhile.
        found = {}
        for entry in entries:
            if unsaved := self._unsaved.get(entry):
                found[entry] = unsaved.packed
        others = [entry for entry in entries if entry not in found]
        for document in self._fetch(others, ["result"]):
            found[document[KEY]] = bytes(document["result"])
        return found

    def present(self, entries: Sequence[str]) -> set[str]:
        """Return the entries, among these, that have a usable result in the store."""
        return {document[KEY] for document in self._fetch(entries, [])}

    def _fetch(self, entries: Sequence[str], fields: list[str]) -> Iterator[Document]:
        """Yield the stored documents of these entries, except those that no longer count."""
        wanted = list(dict.fromkeys(entries))
        now = present.now().replace(tzinfo=None)
        for document, _ in self.store.fetch(wanted, None, ["format", "run", "expires", *fields]):
            if document.get("expires", datetime.max) <= now:
                self._has_met_expired = True
                continue
            checked(document, "the cache", FORMAT)
            if document["run"] == self._tag.run or not self._afresh:
                yield document

    def add(self, entry: str, packed: bytes, uses: Document) -> None:
        """Keep a packed result until the next `save`, unless it is too large for one document.

        `uses` are the fields that name the helpers' results which went into it.
        """
        document: Document = {
            KEY: entry,
            "format": FORMAT,
            "owner": self._tag.owner,
            "run": self._tag.run,
            **uses,
        }
        if expires := expiry_of(packed):
            document["expires"] = expires
        document["at"] = datetime.now(UTC)
        document["result"] = packed
        with suppress(InvalidDocument):
            self._unsaved[entry] = _Unsaved(packed, self.store.encode(document))

    def save(self) -> None:
        """Write the results that were added. One that the store refuses is simply not cached."""
        unsaved = self._unsaved.copy()
        may_replace = self._afresh or self._has_met_expired
        with suppress(Refused):
            self.store.put([each.row for each in unsaved.values()], new=not may_replace)
        for entry in unsaved:
            del self._unsaved[entry]

    def remove(self, entries: Sequence[str]) -> None:
        if entries:
            self.store.delete(entries)

    def prune(self, needed: Iterable[str], before: datetime | None = None) -> int:
        """Remove the builder's entries that are not needed, and return their number.

        Those that were made from the time `before` on are kept.
        """
        removed = 0
        for page in pages(self._unneeded(needed, before)):
            self.remove(page)
            removed += len(page)
        return removed

    def _unneeded(self, needed: Iterable[str], before: datetime | None) -> Iterator[str]:
        """Compare the two sorted streams of entries, as neither need fit in memory."""
        criteria: Document = {"owner": self._tag.owner}
        if before:
            criteria["at"] = {"$lt": before}
        documents = self.store.scan(KEY, ["format"], criteria)
        stored_rows = ((checked(document, "the cache", FORMAT)[KEY],) for document in documents)
        needed_rows = ((entry,) for entry in sort_on_disk(needed, str))
        for needed_row, stored_row in side_by_side(needed_rows, stored_rows):
            if stored_row and not needed_row:
                (entry,) = stored_row
                yield entry
