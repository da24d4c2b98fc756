"""How a manifest record of format 1 differs from today's.

Fields that it lacks take their defaults, and its `programs` and `files` are not read. Only the
record of a map-reduce's second stage needs more than that.
"""

from __future__ import annotations

from dataclasses import replace

from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.incremental.manifest.record import Manifest


def upgraded_record(record: Manifest, builder: Identity, lineage: Lineage) -> Manifest:
    """Return the record with its `part_of`, if format 1 kept it for this stage of a builder.

    Format 1 did not say which first stage a later stage belongs to. It made the later stage's id
    from its name, the store of pairs, and the query for the first stage's pairs.
    """
    if not builder.part_of or record.part_of:
        return record
    pairs = lineage.sources[0].store.identity
    own_pairs = {marks.TAG: {"$regex": f"^1:{builder.part_of}:"}}
    in_format_1 = replace(builder, scope=[(pairs, own_pairs)])
    if record.owner != in_format_1.name_digest + in_format_1.scope_digest:
        return record
    return replace(record, part_of=builder.part_of)
