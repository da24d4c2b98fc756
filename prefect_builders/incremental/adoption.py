"""Taking over documents that maggma built, without building them again."""

from __future__ import annotations

from prefect_builders.builders.base import grouper
from prefect_builders.incremental import marks
from prefect_builders.incremental.planner import PAGE, Survey
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.values import get_path, order_key

BATCH_BYTES = 16 * 2**20


def adopt(survey: Survey) -> None:
    """Give each a `_build` field, so that a later change of the builder is noticed."""
    target, version = survey.lineage.target, survey.builder.version
    tag = survey.tag._replace(run="maggma")  # this run neither built nor tried them
    for page in grouper(survey.adoptions, PAGE):
        revisions = {order_key(key): revision for key, revision in page}
        rows: list[Encoded] = []
        size = 0
        for document, _ in target.fetch([key for key, _ in page]):
            key, failed = get_path(document, target.key), marks.is_failure(document)
            mark = marks.new_mark(tag._replace(failed=failed), revisions[order_key(key)], version)
            document[marks.FIELD] = mark | ({"error": str(document["error"])} if failed else {})
            rows.append(Encoded(key, to_bson(document)))
            if (size := size + len(rows[-1].data)) > BATCH_BYTES:
                target.put(rows)
                rows, size = [], 0
        target.put(rows)
