"""Giving marks of format 1 a digest of content, so that a scan by content can compare them."""

from __future__ import annotations

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.candidates import Pair
from prefect_builders.incremental.records import Records
from prefect_builders.stores.documents.values import order_key


def with_missing_reads(records: Records, page: list[Pair]) -> list[Pair]:
    """Give each mark that has no `read` the present one, if its `rev` is up to date."""
    keys = [key for _, (key, read, _) in page if read is None]
    if not keys or records.by_content:  # the dates of another source prove nothing
        return page

    stored_revisions = {
        order_key(key): revision for key, revision, _ in records.target.built_for(keys)
    }
    up_to_date = {
        order_key(key)
        for key, revision, _ in records.lineage.current(keys)
        if marks.same_revision(revision, stored_revisions.get(order_key(key)))
    }

    upgraded: list[Pair] = []
    for expected, (key, read, tag) in page:
        if order_key(key) in up_to_date:
            _, read, _ = expected
        upgraded.append((expected, (key, read, tag)))
    return upgraded
