"""The reduce phase's items: which keys have changed, and which of their pairs have to be read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import Touched
from prefect_builders.incremental.group_key import PLAIN
from prefect_builders.incremental.lineages.bundles import Wanted
from prefect_builders.incremental.lineages.lineage import (
    Expected,
    Lineage,
    ReadItem,
    StoredRevisions,
)
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.mapreduce.buckets import Bucket
from prefect_builders.mapreduce.pairs import BY_KEY, named_in
from prefect_builders.mapreduce.partials import (
    ChangedLeaf,
    ChangedPair,
    OutdatedBuckets,
    PartialsStore,
    StoredBuckets,
)
from prefect_builders.mapreduce.reader import Emitted, PairsReader
from prefect_builders.mapreduce.revisions import Checksum, is_bucketed
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key


class BucketsHint(TypedDict):
    """The hint of a key whose buckets are to be kept. Any other key's is its number of pairs.

    Attributes
    ----------
    pairs : int
        About how many pairs have to be read.
    code : str
        The fingerprint with which the buckets are stored.
    baseline : str
        The revision of the stored buckets, if they are right but for the `changed` pairs.
    changed : list of str
        The `_id`s of those pairs.
    """

    pairs: int
    code: str
    baseline: str
    changed: list[str]


class _Baseline(NamedTuple):
    """A key whose stored buckets are those of its result in the target."""

    key: Any
    root: Bucket
    revision: str


class ByEmittedKey(Lineage):
    """An item is all of one owner's pairs with one key.

    A checkpoint claims that a result's revision is right for every pair that the feed has not named
    since. So the buckets that have that revision need to be corrected only for the named pairs.

    `keeps_buckets` is False if a partial result could go stale while its pairs stay the same.
    """

    revision_is_content = True

    def __init__(
        self,
        pairs: Store,
        owner: str,
        partials: PartialsStore,
        has_combiner: bool,
        keeps_buckets: bool,
    ) -> None:
        self._pairs = PairsReader(as_store(pairs), owner)
        super().__init__([SourceView(pairs, self._pairs.query, None, False)])
        self._partials = partials
        self._has_combiner = has_combiner
        self._keeps_buckets = has_combiner and keeps_buckets
        # What planning from feeds has found out. Both dicts go by the `order_key` of the key.
        self._code = ""
        self._changed = defaultdict[Any, list[str]](list)
        self._changed_keys: list[Any] = []
        self._baselines: dict[Any, _Baseline] = {}

    # Planning

    def touched(self, number: int, ids: list[Any]) -> Touched | None:
        keys = [named_in(pair_id).get("key") for pair_id in ids]
        if not all(type(key) in PLAIN for key in keys):
            return None
        if self._keeps_buckets:
            for pair_id, key in zip(ids, keys, strict=True):
                if order_key(key) not in self._changed:
                    self._changed_keys.append(key)
                self._changed[order_key(key)].append(pair_id)
        return Touched(keys, [])

    def take_baseline(self, code: str, stored_revisions: StoredRevisions) -> None:
        if not self._keeps_buckets:
            return
        self._code = code
        roots = self._partials.roots(self._changed_keys, code)
        stored = stored_revisions([key for key, _ in roots])
        for key, root in roots:
            checksum = root.checksum()
            revision = checksum.revision(has_combiner=True)
            # Once most buckets have changed, it is quicker to read all the pairs in one go.
            changes = len(self._changed[order_key(key)])
            is_worthwhile = (changes - 1) * limits.BUCKET_SIZE <= checksum.count
            if is_worthwhile and revision == stored.get(order_key(key)):
                self._baselines[order_key(key)] = _Baseline(key, root, revision)

    def drop_baseline(self) -> None:
        self._baselines.clear()

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        for key, checksum in self._pairs.checksums(near):
            hint: int | BucketsHint = checksum.count
            if self._code and is_bucketed(checksum.count, self._has_combiner):
                hint = BucketsHint(pairs=checksum.count, code=self._code, baseline="", changed=[])
            yield key, checksum.revision(self._has_combiner), hint

    def current(self, keys: Sequence[Any], by_content: bool = False) -> Iterator[Expected]:
        others = []
        for key in keys:
            baseline = self._baselines.get(order_key(key))
            if baseline and (row := self._expected_from(baseline)):
                yield row
            else:
                others.append(key)
        yield from super().current(others, by_content)

    def _expected_from(self, baseline: _Baseline) -> Expected | None:
        """Return a key's row, found by reading only its changed pairs, or None if that fails."""
        changed = self._changed[order_key(baseline.key)]
        buckets = StoredBuckets(self._partials, baseline.key, self._code)
        before = Checksum()
        pairs_to_read = 0
        try:
            for part in buckets.opened(baseline.root, _with_places(changed)):
                if isinstance(part, ChangedLeaf):
                    results = dict(zip(part.leaf.ids, part.leaf.results, strict=True))
                    before.add([results[each] for each in part.changed_ids if each in results])
                    pairs_to_read += len(results)
        except OutdatedBuckets:
            return None
        checksum = baseline.root.checksum()
        checksum.include(-before.count, -before.total)
        checksum.add(self._pairs.results_of(changed))
        if not is_bucketed(checksum.count, has_combiner=True):
            return None
        hint = BucketsHint(
            pairs=pairs_to_read, code=self._code, baseline=baseline.revision, changed=changed
        )
        return baseline.key, checksum.revision(has_combiner=True), hint

    def weight(self, hint: int | BucketsHint) -> int:
        return hint["pairs"] if isinstance(hint, dict) else hint

    def selected(self, query: Document) -> Iterator[Any]:
        found = self._pairs.store.scan("key", [], both(self._pairs.query, query))
        return (pair["key"] for pair in found)

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        found = self._pairs.store.query(both(self._pairs.query, among("key", [key])), ["_id"])
        return [pair["_id"] for pair in found]

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        """A key that nothing emits always goes, if this builder made it."""
        found = target.fetch(keys, {marks.TAG: {"$exists": True}}, [target.key])
        return [get_path(document, target.key) for document, _ in found]

    def check(self) -> None:
        """There are no pairs before the first run, and nothing is wrong with that."""

    def prepare(self) -> None:
        self._pairs.store.prepare(BY_KEY, unique=False)

    # Reading

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        for bundle in self._bundles(wanted):
            yield from map(self._stamped, self._pairs.whole(bundle))

    def read_to_build(self, wanted: Wanted) -> Iterator[ReadItem]:
        to_read_whole = []
        for key, hint in wanted:
            if item := self._read_changes(key, hint):
                yield self._stamped(item)
            else:
                to_read_whole.append((key, hint))
        codes = {
            order_key(key): hint["code"] for key, hint in to_read_whole if isinstance(hint, dict)
        }
        for bundle in self._bundles(to_read_whole):
            with_buckets = set(map(order_key, self._partials.with_buckets(bundle)))
            for item in self._pairs.whole(bundle):
                item.has_old_buckets = order_key(item.stored_key) in with_buckets
                if code := codes.get(order_key(item.stored_key)):
                    item.buckets = StoredBuckets(self._partials, item.stored_key, code)
                yield self._stamped(item)

    def _read_changes(self, key: Any, hint: int | BucketsHint) -> Emitted | None:
        """Return the key's item from its stored buckets, or None if they will not do."""
        if not (isinstance(hint, dict) and hint["baseline"]):
            return None
        for _, root in self._partials.roots([key], hint["code"]):
            if root.checksum().revision(has_combiner=True) != hint["baseline"]:
                return None
            buckets = StoredBuckets(self._partials, key, hint["code"])
            with suppress(OutdatedBuckets):
                item = self._pairs.changed(key, buckets, root, _with_places(hint["changed"]))
                if item.sample and is_bucketed(item.checksum.count, has_combiner=True):
                    return item
        return None

    def _bundles(self, wanted: Wanted) -> Iterator[list[Any]]:
        """Yield lists of keys whose pairs are read with one query."""
        bundle = []
        pairs = 0
        for key, hint in wanted:
            bundle.append(key)
            pairs += self.weight(hint)
            if pairs >= limits.BUNDLE_DOCUMENTS:
                yield bundle
                bundle = []
                pairs = 0
        if bundle:
            yield bundle

    def _stamped(self, item: Emitted) -> ReadItem:
        revision = item.checksum.revision(self._has_combiner)
        return item.stored_key, {"rev": revision, "read": revision}, item, ""


def _with_places(pair_ids: list[str]) -> list[ChangedPair]:
    return [ChangedPair(order_key(named_in(each)["source"]), each) for each in set(pair_ids)]
