"""The function's results, by input and by version of the builder, in a store beside the target.

Format 1 has one document for each result: `format`, `owner`, `run`, `at`, and the `result` as BSON.
Its key, `entry`, is a digest of the owner, the fingerprint and the input. A result that
expires has that moment in `expires`, both in the document and beside the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from prefect_builders.calls.function import Input
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import present
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.lookups.lookup import lookups_of
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.pages import pages
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Encoded, Refused, from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX, KEY = "_cache", "entry"


def pack(result: Any, expires: datetime | None = None) -> bytes:
    return to_bson({"result": result} | ({"expires": expires} if expires else {}))


def expiry_of(data: bytes) -> datetime | None:
    return from_bson(data).get("expires")


def unpack(data: bytes) -> Any:
    return from_bson(data)["result"]


class InputCodecs(NamedTuple):
    """The codecs of the stores that a function's item and each look-up's answer come from."""

    item: Codec
    answers: dict[str, Codec]

    @classmethod
    def of(cls, builder: Any) -> InputCodecs:
        lookups = lookups_of(builder)
        answers = {name: as_store(lookup.store).codec for name, lookup in lookups.items()}
        return cls(as_store(builder.sources[0]).codec, answers)


class Cache:
    """The entries for `tag`'s builder. With `afresh`, only those of `tag`'s own run count.

    One thread may `save` while another reads and adds.
    """

    def __init__(self, store: Store, tag: Tag, afresh: bool, codecs: InputCodecs) -> None:
        self._codecs = codecs
        self.store, self._tag, self._afresh = store, tag, afresh
        self._has_met_expired = False
        self._unsaved: dict[str, tuple[bytes, Encoded]] = {}

    def entry_for(self, given: Input) -> tuple[str, Input]:
        """The input's entry, and the input as it was digested, which the function is to get."""
        codecs = self._codecs
        item = recoded(given[0], codecs.item, CODEC)
        answers = {
            name: recoded(answer, codecs.answers[name], CODEC)
            for name, answer in sorted(given[1].items())
        }
        data = to_bson({"item": item, "answers": answers})
        version = f"{self._tag.owner}:{self._tag.fingerprint}:".encode()
        entry = hashlib.blake2b(version + data, digest_size=16).hexdigest()
        digested = from_bson(data)
        item = recoded(digested["item"], CODEC, codecs.item)
        answers = {
            name: recoded(answer, CODEC, codecs.answers[name])
            for name, answer in digested["answers"].items()
        }
        return entry, Input(item, answers)

    def results(self, entries: Sequence[str]) -> dict[str, bytes]:
        """The packed results of those entries that it has."""
        # In this order, as `save` moves them from the first place to the second.
        found = {entry: kept[0] for entry in entries if (kept := self._unsaved.get(entry))}
        stored = self._fetch([entry for entry in entries if entry not in found], ["result"])
        return found | {document[KEY]: bytes(document["result"]) for document in stored}

    def present(self, entries: Sequence[str]) -> set[str]:
        return {document[KEY] for document in self._fetch(entries, [])}

    def _fetch(self, entries: Sequence[str], fields: list[str]) -> Iterator[Document]:
        wanted = list(dict.fromkeys(entries))
        now = present.now().replace(tzinfo=None)
        for document, _ in self.store.fetch(wanted, None, ["format", "run", "expires", *fields]):
            if document.get("expires", datetime.max) <= now:
                self._has_met_expired = True
                continue
            if checked(document, "the cache", FORMAT)["run"] == self._tag.run or not self._afresh:
                yield document

    def add(self, entry: str, result: bytes) -> None:
        """Keep a packed result until the next `save`, unless it is too large for one document."""
        document: Document = {
            KEY: entry,
            "format": FORMAT,
            "owner": self._tag.owner,
            "run": self._tag.run,
        }
        if expires := expiry_of(result):
            document |= {"expires": expires}
        with suppress(InvalidDocument):
            row = self.store.encode(document | {"at": datetime.now(UTC), "result": result})
            self._unsaved[entry] = result, row

    def save(self) -> None:
        unsaved = self._unsaved.copy()
        replaces = self._afresh or self._has_met_expired
        with suppress(Refused):
            self.store.put([row for _, row in unsaved.values()], new=not replaces)
        for entry in unsaved:
            del self._unsaved[entry]

    def remove(self, entries: Sequence[str]) -> None:
        if entries:
            self.store.delete(entries)

    def prune(self, needed: Iterable[str]) -> int:
        """Remove all the builder's other entries, and say how many they were."""
        stored = self.store.scan(KEY, ["format"], {"owner": self._tag.owner})
        entries = ((checked(document, "the cache", FORMAT)[KEY],) for document in stored)
        pairs = side_by_side(((entry,) for entry in sort_on_disk(needed, str)), entries)
        removed = 0
        for page in pages(has[0] for wants, has in pairs if has and not wants):
            self.remove(page)
            removed += len(page)
        return removed
