"""Reading a builder's change feeds at the start of a run, and choosing how to find candidates."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes import window
from prefect_builders.incremental.changes.checkpoint import Checkpoint
from prefect_builders.incremental.changes.feed_reading import (
    LINK_LISTS_ROLE,
    FeedReading,
    FeedStart,
)
from prefect_builders.incremental.changes.followed import (
    LOOKUP_ROLE,
    Followed,
    Touched,
    source_role,
)
from prefect_builders.incremental.changes.other_writes import handovers_of_others, keys_rewritten
from prefect_builders.incremental.changes.steady_queries import unsteady_parts
from prefect_builders.incremental.expiry import expired_keys
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.moving_query import declared_query
from prefect_builders.incremental.protocol import PlannerOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import order_key
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, PositionLost

# A change costs about three times as much to trace as a document costs to compare.
CHANGES_PER_ITEM = 1 / 3
_TARGET_ROLE = "target "
RENEWALS_ROLE = "renewals"


def read_feeds(
    records: Records, options: PlannerOptions, at_one_moment: bool = False
) -> FeedReading:
    """Read the builder's feeds, and choose how to find the candidates.

    This must come before any document is read, or a change in between would be lost. With
    `at_one_moment`, a source whose documents form groups is from now on read as it is now.
    """
    lineage = records.lineage
    before_the_moment = None
    if at_one_moment and lineage.forms_groups:
        before_the_moment = _fix_the_moment(lineage)
    reading = _read_all(records, options)
    if before_the_moment:  # later changes do not show at that moment, so the next run needs them
        for number, start in enumerate(reading.feed_starts):
            if start.role == source_role(0):
                reading.feed_starts[number] = start._replace(position=before_the_moment)
    dates_will_do = records.definition.compare_content is False or lineage.revision_is_content
    reading.by_content = records.by_content or (reading.feedless and not dates_will_do)
    return reading


def _fix_the_moment(lineage: Lineage) -> Position | None:
    """Have the source read at one moment if it can be. Return its feed's position before that."""
    source = lineage.sources[0]
    feed = source.present_store.feed()
    position = None if isinstance(feed, NoFeed) else feed.now()
    source.read_as_of(source.present_store.present_moment())
    return position if source.moment else None


def changed_while_planning(records: Records, reading: FeedReading) -> bool:
    """Return whether groups were chosen by the feed, and then read from a source that had moved on.

    A document that had changed group meanwhile would be in two groups, or in none.
    """
    lineage = records.lineage
    if reading.scan_because or not lineage.forms_groups or lineage.sources[0].moment:
        return False
    start = next(each for each in reading.feed_starts if each.role == source_role(0))
    changes = start.feed.read(start.position, 0, reading.seconds)
    is_quiet = isinstance(changes, Changes) and changes.complete and not changes.ids
    return not is_quiet


def _basis(records: Records, followed: list[Followed]) -> str:
    """Return the digest of the code, the queries and the settings that a checkpoint holds for."""
    builder = records.definition
    declared = {
        source_role(number): declared_query(source.given_query)
        for number, source in enumerate(records.lineage.sources)
    }
    # A look-up's query and its store's key decide its answers, and are not in the fingerprint.
    views = [[each.role, declared.get(each.role, each.query), each.store.key] for each in followed]
    settings = [records.fingerprint.digest, builder.archive, builder.delete_orphans]
    # What counts as stale can differ from one format to the next, so an upgrade scans once.
    return marks.content_digest({"": [marks.FORMAT, *settings, records.manifest.keys, views]})


def _read_all(records: Records, options: PlannerOptions) -> FeedReading:
    """Read the feed of every followed store, and of the target."""
    followed = records.lineage.followed()
    sources = records.lineage.sources
    checkpoint = Checkpoint.from_stored(records.before.checkpoint)
    reading = FeedReading(_basis(records, followed), checkpoint)
    reading.handovers = handovers_of_others(records)
    if any(callable(source.given_query) for source in sources):
        reading.window = window.packed([source.query for source in sources])
    if not records.lasting:
        reading.feedless = True
        reading.scan(f"the login may not keep a manifest beside {records.target.store.name}")
        return reading
    for each in followed:
        changed_ids = _read(reading, each.role, each.store, is_target=False)
        _trace(records, reading, each, changed_ids)
    if not reading.feedless:
        records.lineage.take_baseline(records.fingerprint.digest, partial(_good_revisions, records))
    stores = stores_with_marks(records.target)
    # In a scan, a target's feed only finds edits by hand, and a sink's state has none.
    if reading.feedless and records.target.store.reads_a_copy:
        stores = {}
    else:
        _check_for_dropped_stores(reading, stores)
    for role, store in stores.items():
        if ids := _read(reading, role, store, is_target=True):
            records.lineage.drop_baseline()
            _trace_target(records, reading, role, store, ids)
    has_every_feed = len(reading.feed_starts) == len(followed) + len(stores)
    if records.definition.lookups and has_every_feed:
        _follow_link_lists(records, reading)
    _check_basis(records, reading, followed, options)
    _trace_window(records, reading, followed)
    _add_expired(records, reading)
    if reading.scan_because:
        records.lineage.drop_baseline()
    return reading


def _good_revisions(records: Records, keys: list[Any]) -> dict[Any, Any]:
    """Return the stored revisions of those of the items that were built, and have not failed."""
    failed = {order_key(entry["key"]) for entry in records.failure_log.entries_for(keys)}
    return {
        order_key(key): revision
        for key, revision, tag in records.target.built_for(keys)
        if tag.endswith(f":{marks.State.OK}") and order_key(key) not in failed
    }


def stores_with_marks(target: Target) -> dict[str, Store]:
    """Return the target's stores by their roles. Most targets have only themselves."""
    stores = {f"{_TARGET_ROLE}{number}": store for number, store in enumerate(target.stores())}
    if target.renewals.exists():
        stores[RENEWALS_ROLE] = target.renewals.store
    return stores


def _check_for_dropped_stores(reading: FeedReading, stores: dict[str, Store]) -> None:
    """Have everything compared if a store that had marks at the checkpoint is gone."""
    for entry in reading.before.positions if reading.before else ():
        role = entry["role"]
        had_marks = role == RENEWALS_ROLE or role.startswith(_TARGET_ROLE)
        if had_marks and role not in stores:
            reading.lost = True
            reading.compare_all("a collection with marks has been dropped from beside the target")


def _follow_link_lists(records: Records, reading: FeedReading) -> None:
    """Note the items whose marks name a list that has been removed. They need it written again."""
    reading.needs_link_lists = True
    lists = records.target.link_lists
    had_lists = reading.before and reading.before.position(LINK_LISTS_ROLE, lists.store.identity)
    if not (had_lists or lists.exists()):
        # The run may write the first list. If it does not, its checkpoint leaves this out.
        if isinstance(feed := lists.store.feed(), Feed):
            start = FeedStart(LINK_LISTS_ROLE, lists.store, feed, feed.now(), is_target=False)
            reading.feed_starts.append(start)
        return

    def touched(names: list[Any]) -> Touched:
        return Touched([], list(lists.absent(names)), links_by_content=True)

    names = _read(reading, LINK_LISTS_ROLE, lists.store, is_target=False)
    _trace(records, reading, Followed(LINK_LISTS_ROLE, lists.store, touched), names)


def _read(reading: FeedReading, role: str, store: Store, is_target: bool) -> list[Any]:
    """Return the `_id`s that changed in a store. If its feed cannot tell, have the run scan."""
    feed = store.feed()
    if isinstance(feed, NoFeed):
        if not role.startswith(LOOKUP_ROLE):  # a look-up's answer always counts by its content
            reading.feedless = True
        reading.scan(f"{store.name} has no change feed: {feed.reason}")
        return []
    position = reading.before.position(role, store.identity) if reading.before else None
    answer = None
    if not position:
        reading.compare_all(f"no run has left a position in the change feed of {store.name}")
    elif reading.explains_sources or not reading.compare_all_because:
        worth_tracing = int(reading.known_items * CHANGES_PER_ITEM)
        limit = min(max(limits.LEAST_CHANGES, worth_tracing), limits.MOST_CHANGES)
        answer = feed.read(position, limit, reading.seconds)
    if isinstance(answer, Changes) and answer.complete:
        reading.feed_starts.append(FeedStart(role, store, feed, answer.position, is_target))
        reading.changed[role] = len(answer.ids)
        if answer.only_edits:
            reading.only_edited.add(role)
        return answer.ids
    if isinstance(answer, PositionLost):
        reading.lost = True
        reading.compare_all(
            f"the position in the change feed of {store.name} is lost: {answer.reason}"
        )
    elif answer:
        because = f"the change feed of {store.name} would take longer"
        reading.compare_all(because, sources_known=is_target)
    reading.feed_starts.append(FeedStart(role, store, feed, feed.now(), is_target))
    return []


def _trace(records: Records, reading: FeedReading, followed: Followed, ids: list[Any]) -> None:
    """Note the items that read the changed documents, now or before."""
    has_lookups = bool(records.definition.lookups)  # Only their links go into lists.
    for page in pages(ids):
        touched = followed.touched(page)
        if touched is None:
            reading.scan(f"a change in {followed.store.name} cannot be traced to its items")
            return
        keys = _by_order(touched.keys)
        linked: dict[Any, Any] = {}
        for some in pages(records.target.linked(touched.links, through_lists=has_lookups)):
            linked |= _by_order(some)
            if len(linked) > limits.MOST_CHANGES:  # as when one product is in a million orders
                break
        reading.touched |= keys | linked
        reading.content_keys |= keys
        if touched.links_by_content:
            reading.content_keys |= linked
        if len(reading.touched) > limits.MOST_CHANGES:
            reading.compare_all(
                f"the changes in {followed.store.name} concern too many items to list"
            )
            return


def _trace_target(
    records: Records, reading: FeedReading, role: str, store: Store, ids: list[Any]
) -> None:
    """Note the items whose documents have changed. Unless runs did that, have this one scan."""
    tally = reading.tally
    keys = None
    if tally and not reading.scan_because:
        keys = keys_rewritten(records, store, ids, role in reading.only_edited, tally)
    if keys is None:
        because = f"{store.name} was written by something other than a finished run"
        reading.scan(because, sources_known=True)
        reading.content_keys |= _by_order(records.target.keys_of_ids(store, ids))
    else:
        reading.touched |= _by_order(keys)
        reading.content_keys |= _by_order(keys)


def _trace_window(records: Records, reading: FeedReading, followed: list[Followed]) -> None:
    """Note the items whose documents a moving query has taken in or let go since the checkpoint."""
    before = reading.before.window if reading.before else b""
    if before == reading.window:
        return
    if reading.scan_because or not (before and reading.window):
        reading.scan("the query has changed")
        return
    by_role = {each.role: each for each in followed}
    earlier_queries = window.unpacked(before)
    for number, source in enumerate(records.lineage.sources):
        crossed = window.crossed_ids(source, earlier_queries[number])
        ids = list(islice(crossed, limits.MOST_CHANGES + 1))
        if len(ids) > limits.MOST_CHANGES:
            reading.scan("the query has moved over too many documents to list")
            return
        _trace(records, reading, by_role[source_role(number)], ids)


def _add_expired(records: Records, reading: FeedReading) -> None:
    """Note the items that have expired, which no feed names."""
    if records.definition.expires is None or reading.scan_because:
        return
    expired = expired_keys(records.target, records.now, reading.unexpired_as_of)
    keys = list(islice(expired, limits.MOST_CHANGES + 1))
    if len(keys) > limits.MOST_CHANGES:
        reading.scan("too many items have expired to list", sources_known=True)
    else:
        reading.touched |= _by_order(keys)


def _check_basis(
    records: Records, reading: FeedReading, followed: list[Followed], options: PlannerOptions
) -> None:
    """Note what else can make items stale, or the counts wrong, without a change in any feed."""
    before = reading.before
    if not (before and reading.feed_starts):
        return
    if before.basis != reading.basis or records.by_content:
        reading.scan("the builder or its query has changed")
    if part := next(unsteady_parts([each.query for each in followed]), None):
        reading.scan(f"the query has {part}, so what it matches may change without a write")
    if options.full or options.query or options.take_over:
        reading.scan("the run is a full rebuild, has a query, or takes over", sources_known=True)
    logged = records.failure_log.count()
    if logged < before.logged:
        reading.compare_all("the failure log has lost entries")
    elif logged > before.logged:
        reading.scan("a run that did not finish has recorded failures")
    if before.handovers != reading.handovers:
        reading.scan("another builder of the target has taken over some keys", sources_known=True)
    if not before.tally:
        reading.scan("the last run left items without a document")
    elif logged > limits.MOST_CHANGES:
        reading.scan("so many items have failed", sources_known=True)


def _by_order(keys: Iterable[Any]) -> dict[Any, Any]:
    return {order_key(key): key for key in keys}
