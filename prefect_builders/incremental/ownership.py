"""Which documents in a target are this builder's.

An owner is a digest of the builder's name, followed by one of its sources and query. Two builders
can so share a target even if they differ in their query alone.
"""

from __future__ import annotations

from collections import Counter

from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.lineage import DUPLICATED, Lineage
from prefect_builders.incremental.streams import side_by_side

NAME_LENGTH = 8


def name_digest(name: str) -> str:
    return digest(name, NAME_LENGTH)


def first_owner(name: str, lineage: Lineage) -> str:
    scope = [(source.store.identity, source.query) for source in lineage.sources]
    return name_digest(name) + digest(scope, NAME_LENGTH)


def find_owner(name: str, fingerprint: str, lineage: Lineage) -> str:
    """The owner that this builder reads and writes as.

    A builder whose query, address or name was edited has no document under its new owner. An
    owner of its name, or of its code, is its former self if the two share most of the keys of the
    smaller one, and a document is up to date. It goes on as that owner, and rebuilds nothing.
    """
    named, own = name_digest(name), first_owner(name, lineage)
    related = f"^{marks.FORMAT}:({named}|[0-9a-f]+:{fingerprint})"
    if lineage.has_tag(f"^{marks.FORMAT}:{own}:") or not lineage.has_tag(related):
        return own
    needed, theirs, shared, current = 0, Counter[str](), Counter[str](), set()
    for expected, built in side_by_side(lineage.expected(), lineage.built()):
        needed += expected is not None
        if not built or built[2] in ("", DUPLICATED):
            continue
        tag = marks.parse_tag(built[2])
        theirs[tag.owner] += 1
        if expected and (tag.owner.startswith(named) or tag.fingerprint == fingerprint):
            shared[tag.owner] += 1
            if not lineage.revisions_last or marks.same_revision(expected[1], built[1]):
                current.add(tag.owner)
    for owner, count in shared.most_common():
        if owner in current and 2 * count > min(needed, theirs[owner]):
            return owner
    return own
