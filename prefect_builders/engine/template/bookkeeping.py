"""What a template's run writes before its first chunk, and after its last.

`TemplateRun` calls `prepare_stores` before the first chunk. `Ending` calls the other functions
after the last. A *leftover* is a target document whose item a clean build would no longer make.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.report import Counts
from prefect_builders.engine.retries import retried_write
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.checkpoint import Tally
from prefect_builders.incremental.changes.own_writes import OwnWrites
from prefect_builders.incremental.expiry import prepare_for_expiry, unexpired_as_of
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.target.flat import OVERWRITTEN
from prefect_builders.incremental.target.kept import inherit, keep
from prefect_builders.incremental.target.leftovers import Fate, settle_leftovers
from prefect_builders.incremental.target.unique_values import DUPLICATE_ADVICE
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import Document, order_key


def prepare_stores(definition: TemplateDefinition, plan: RunPlan, has_indexes: bool) -> None:
    """Record who the builder is, make its indexes, and do all that needs no processing.

    `has_indexes` says that the target exists, and that its indexes were seen to a moment ago.
    """
    records = plan.records
    findings = plan.findings
    target = plan.records.target
    target.store.check_as_target()
    if records.fingerprint.files:
        records.file_log.begin(records.fingerprint.files)
    if findings.start_over:
        records.check_version()
        target.clear()
        records.failure_log.clear()
    record = records.manifest
    if plan.reading.scan_because:  # otherwise they can wait for the end of the run
        record = replace(record, sizes=input_sizes.as_stored(plan.sizes))
    if plan.writer:
        record = replace(record, writer=plan.writer, writing=True)
    if record != records.before:
        records.claim(record)
    elif len(findings.kept) or len(findings.relinked):
        records.check_version()
    for keys in pages(findings.duplicated):
        with records.fenced():
            target.delete(keys)
    # A build with no results leaves an empty target, which the next builder then finds.
    writes = len(findings.work) + len(findings.kept) + len(findings.relinked)
    if not has_indexes and (writes or not target.store.exists()):
        target.prepare(by_content=plan.reading.by_content and plan.reading.feedless)
        records.lineage.prepare()
        if "ensure_indexes" in definition.overrides:
            definition.builder.ensure_indexes()
    if definition.expires is not None and len(findings.work):
        prepare_for_expiry(target)
    for owner in findings.replaced_owners:
        inherit(target, owner)
        records.forget(owner)
    for expected in pages(chain(findings.kept, findings.relinked)):
        with records.fenced():
            findings.links_are_whole &= keep(
                records, expected, plan.tag, plan.reading.by_content, plan.reading.needs_link_lists
            )
    for keys in pages(findings.needless_failures):
        records.failure_log.remove(keys)


def warn_of_changed_files(plan: RunPlan) -> None:
    """Warn if a file that the builder's code reads has changed during the run."""
    if len(plan.findings.work) and (files := plan.records.file_log.generation_now()).changed:
        builder = plan.records.definition
        message = "%s changed while %s was reading it, so the next run rebuilds everything."
        builder.logger.warning(message, files.changed_files, builder.name)


def remove_leftovers(plan: RunPlan, keys: Iterable[Any], holding: bool = False) -> Counts:
    """Remove or mark the documents of these items, as the builder says. See `sort_leftovers`."""
    plan.records.lineage.look_again()  # A source may have come back since the plan was made.
    fates = Counter[Fate]()
    lineage = plan.records.lineage
    regrouped = 0

    def settle(absent: Sequence[Any]) -> Counter[Fate]:
        with plan.records.fenced():
            return settle_leftovers(plan.records, absent, plan.tag, holding)

    for page in pages(keys):
        absent = lineage.absent(page)
        if lineage.forms_groups:  # a group that has come back still has its old document
            regrouped += len(page) - len(absent)
        fates += retried_write(partial(settle, absent), plan.options)
    deleted = fates[Fate.DELETE] + fates[Fate.MOVE] + fates[Fate.DISCARD]
    return Counts(
        deleted=deleted,
        moved=fates[Fate.MOVE],
        forgotten=fates[Fate.FORGET],
        regrouped=regrouped,
        orphans=fates[Fate.MARK] + fates[Fate.ARCHIVE] + fates[Fate.LEAVE],
        new_orphans=fates[Fate.MARK] + fates[Fate.ARCHIVE],
    )


def settle_standing_orphans(plan: RunPlan) -> Counts:
    """Count the orphans that an earlier run marked and no feed names, or else remove them."""
    count = plan.findings.standing_orphans
    target = plan.records.target
    if count and plan.records.definition.orphan_policy.removes:
        return remove_leftovers(plan, target.items_of(target.owner, "(orphan|archived)"))
    return Counts(orphans=count)


def checkpoint(plan: RunPlan, own_writes: OwnWrites, counts: Counts, vanished: int) -> Document:
    """Return the checkpoint for a run that built or logged every item that it planned.

    The checkpoint holds the positions in the change feeds from which the next run reads. It has a
    tally of the items and orphans only if this run can be sure of those numbers.
    """
    records = plan.records
    findings = plan.findings
    reading = plan.reading
    if not reading.feed_starts:
        return {}
    if reading.scan_because:  # Made only now, since an index is quicker to build than to keep up.
        records.target.prepare_to_follow()
        records.lineage.prepare_to_follow()
    own_writes.remove_unused_link_lists()
    logged = records.failure_log.count()
    left_out = [source.left_out for source in records.lineage.sources]
    tally = Tally(items=findings.items - counts.gone, orphans=counts.orphans, left_out=left_out)
    settled = counts.deleted + counts.forgotten + counts.orphans - findings.standing_orphans
    if len(findings.leftovers):  # the documents of vanished items must not stand in for them
        settled -= vanished
    # Each comment says what has happened if its condition is false.
    is_tally_exact = (
        counts.gone == vanished  # or the builder dropped some, and no link leads to those
        and settled >= len(findings.leftovers)  # or the source of one has come back
        and counts.failed + counts.failed_earlier == logged  # or another run has logged some
        and not counts.failed_checks  # or deletions are held back, which only a scan finds again
        and findings.links_are_whole
    )
    new_checkpoint = own_writes.checkpoint(tally if is_tally_exact else None, logged, counts.same)
    if new_checkpoint and records.definition.expires is not None:
        built = (key for key, _, _ in findings.work)
        new_checkpoint = replace(
            new_checkpoint, unexpired_as_of=unexpired_as_of(records.target, built, records.now)
        )
    return new_checkpoint.as_stored() if new_checkpoint else records.manifest.checkpoint


def find_overwritten(plan: RunPlan) -> Counts:
    """Record the items whose outputs were overwritten, and return their counts.

    Two items that give an output the same key overwrite each other. The loser has failed.
    """
    records = plan.records
    work = plan.findings.work
    counts = Counts()
    log = records.failure_log
    target = records.target
    if not target.may_collide(key for key, _, _ in work):
        return counts
    planned = (key for key, _, _ in work)
    for keys in chain(pages(planned), pages(log.keys_with(OVERWRITTEN))):
        entries = {order_key(entry["key"]): entry for entry in log.entries_for(keys)}
        # An entry with a stamp was made by a failed attempt, or by this check: it is counted.
        suspects = [key for key in keys if not entries.get(order_key(key), {}).get("read")]
        lost = list(records.lineage.current(target.overwritten(suspects)))
        stamps = records.lineage.read([(key, hint) for key, _, hint in lost])
        failures = [
            (Failure(key, OVERWRITTEN), stamp)
            for key, stamp, _, _ in stamps
            if not _is_being_rebuilt(plan, key, stamp, was_displaced=order_key(key) in entries)
        ]
        cleared = set(entries) - {order_key(failure.key) for failure, _ in failures}
        log.remove([key for key in suspects if order_key(key) in cleared])
        log.add(failures, plan.tag)
        counts += Counts(failed=len(failures), failures=tuple(each for each, _ in failures))
    return counts


def _is_being_rebuilt(plan: RunPlan, key: Any, stamp: Document, was_displaced: bool) -> bool:
    """Say whether an item lacks outputs because it is stale, or another run is writing it."""
    for _, output in plan.records.target.renewed_documents([key], [marks.TAG, marks.READ]):
        mark = output[marks.FIELD]
        if "read" in mark and not marks.same_revision(stamp["read"], mark["read"]):
            return True
        if not was_displaced and marks.parse_tag(mark["tag"]).attempt != plan.tag.attempt:
            return True
    return False


def reopen_blocked_items(plan: RunPlan, counts: Counts) -> bool:
    """Make the items that a unique index has refused stale again, if their values may be free now.

    The document that had such a value may have been rebuilt or removed later in the run, in any
    chunk. Returns whether there are such items.
    """
    findings = plan.findings
    had_documents = len(findings.work) > findings.counts[Reason.NEW]
    has_written = counts.built > counts.same or counts.gone
    if not (counts.failed and (counts.deleted or (had_documents and has_written))):
        return False
    log = plan.records.failure_log
    with closing(Spool[Any]()) as blocked:
        for entry in log.entries():
            if entry["error"].endswith(DUPLICATE_ADVICE):
                blocked.add(entry["key"])
        for keys in pages(blocked):
            log.reopen(keys)
        return len(blocked) > 0


def has_lost_documents(plan: RunPlan, witnesses: Iterable[Any]) -> bool:
    """Say whether the target has lost documents during the run, as when it is dropped.

    `witnesses` are some keys that had documents earlier in the run. One that has none now shows a
    loss, unless its source has gone too.
    """
    target = plan.records.target
    for keys in pages(witnesses):
        present = {order_key(key) for key, _ in target.documents(keys, [marks.TAG])}
        missing = [key for key in keys if order_key(key) not in present]
        if any(plan.records.lineage.current(missing)):
            return True
    return False
