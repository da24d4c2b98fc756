"""Which documents in a target are this builder's.

An owner is a digest of the builder's name, followed by one of its sources and query. Two builders
can so share a target even if they differ in their query alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from prefect_builders.builders.fingerprint import digest
from prefect_builders.builders.templates import marks
from prefect_builders.builders.templates.lineage import Built, Expected, Lineage
from prefect_builders.stores.values import order_key

NAME_LENGTH = 8


def name_digest(name: str) -> str:
    return digest(name, NAME_LENGTH)


def first_owner(name: str, lineage: Lineage) -> str:
    scope = [(source.store.identity, source.query) for source in lineage.sources]
    return name_digest(name) + digest(scope, NAME_LENGTH)


def find_owner(name: str, fingerprint: str, lineage: Lineage) -> str:
    """The owner that this builder reads and writes as.

    A builder whose query, address or name was edited has no document under its new owner. It is
    the same builder if an owner of its name, or of its code, already built one of the very
    documents that it needs. It then goes on as that owner, and rebuilds nothing for the edit.
    """
    named, own = name_digest(name), first_owner(name, lineage)
    related = f"^{marks.FORMAT}:({named}|[0-9a-f]+:{fingerprint})"
    if lineage.has_tag(f"^{marks.FORMAT}:{own}:") or not lineage.has_tag(related):
        return own
    for expected, built in side_by_side(lineage.expected(), lineage.built()):
        if expected and built and marks.same_revision(expected[1], built[1]):
            tag = marks.parse_tag(built[2])
            if tag.owner.startswith(named) or tag.fingerprint == fingerprint:
                return tag.owner
    return own


def side_by_side(
    expected: Iterator[Expected], built: Iterator[Built]
) -> Iterator[tuple[Expected | None, Built | None]]:
    """Pair two streams in key order. A key that only one has is paired with None."""
    has = next(built, None)
    for wants in expected:
        key = wants[0]
        if has and key == has[0] and type(key) is type(has[0]) is not dict:  # nearly always
            yield wants, has
            has = next(built, None)
            continue
        place = order_key(key) if has else None
        while has and order_key(has[0]) < place:
            yield None, has
            has = next(built, None)
        if has and order_key(has[0]) == place:
            yield wants, has
            has = next(built, None)
        else:
            yield wants, None
    while has:
        yield None, has
        has = next(built, None)
