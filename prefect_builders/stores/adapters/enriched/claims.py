"""Which fields of a collection belong to which enricher.

`<collection>._enrichers` has one document, so that one conditional write can change it:

    {"entry": "claims", "format": 1, "version": 3, "claims": {"<id>": ["slug", "embedding"]}}

An id names the stores that hold one enricher's records. An enricher continues the claim that has
its fields, whatever its name. The manifest there then says whether it is the same builder.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from prefect_builders.errors import ConfigurationError, StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.base import Store

FORMAT = 1
SUFFIX = "_enrichers"
_KEY = "entry"
_ID_LENGTH = 8
_MOST_TRIES = 100

Claims = dict[str, list[str]]
"""The fields of each enricher, by its id."""


@dataclass(frozen=True)
class Claim:
    """An enricher's place among those of its collection.

    Attributes
    ----------
    held : set of str
        Those of its fields that it is recorded to write already.
    contested : set of str
        Those of its fields that are recorded under other ids.
    """

    id: str
    held: frozenset[str]
    contested: frozenset[str]


def find_claim(collection: Store, writes: Sequence[str]) -> Claim:
    """Return the claim that has the most of these fields, or a new one. Nothing is written."""
    claims, _ = _stored_claims(collection)
    shared = {id: frozenset(fields).intersection(writes) for id, fields in claims.items()}
    claimed = frozenset[str]().union(*shared.values())
    if not claimed:
        return Claim(_new_id(writes, claims), frozenset(), frozenset())
    best = max(sorted(shared), key=lambda id: len(shared[id]))
    return Claim(best, shared[best], claimed - shared[best])


def save_claim(collection: Store, claim: Claim, writes: Sequence[str]) -> None:
    """Record that the claim has just these fields, including any that it has taken over."""
    for _ in range(_MOST_TRIES):  # A try fails only because another enricher's has succeeded.
        claims, version = _stored_claims(collection)
        if claims.get(claim.id) == sorted(writes):
            return
        others = {id: fields for id, fields in claims.items() if id != claim.id}
        taken = {field for fields in others.values() for field in fields if field in writes}
        if lost := taken - claim.contested:
            raise ConfigurationError(
                f"another enricher has just begun to write {min(lost)!r} in {collection.name}, "
                "and two cannot write one field. Give one of them another field."
            )
        changed = {id: sorted(set(fields) - taken) for id, fields in others.items()}
        changed[claim.id] = sorted(writes)
        record = {_KEY: "claims", "format": FORMAT, "version": version + 1, "claims": changed}
        with closing(collection.sibling(SUFFIX, _KEY)) as records:
            if records.replace_if(record, {"version": version} if version else None):
                return
    raise StoreUnavailable(f"other runs keep changing the enrichers of {collection.name}.")


def give_up_claim(collection: Store, claim: Claim) -> None:
    """Record that an enricher which has been retired has no fields."""
    save_claim(collection, claim, [])
    claims, version = _stored_claims(collection)
    if not any(claims.values()):
        with closing(collection.sibling(SUFFIX, _KEY)) as records:
            records.remove_docs({"version": version})


def stored_claims(collection: Store) -> Claims:
    claims, _ = _stored_claims(collection)
    return claims


def _stored_claims(collection: Store) -> tuple[Claims, int]:
    """Return the claims, and the version of their document, which is 0 if there is none."""
    with closing(collection.sibling(SUFFIX, _KEY)) as records:
        record = records.query_one()
    if record is None:
        return {}, 0
    if record["format"] > FORMAT:
        raise StoreConfigurationError(
            f"{records.name} has format {record['format']}, but this release reads up to format "
            f"{FORMAT}. Upgrade prefect-builders."
        )
    return record["claims"], record["version"]


def _new_id(writes: Sequence[str], claims: Claims) -> str:
    """Return an unused id, which is the same in every process until the claim is saved."""
    text = repr(sorted(writes))
    while (id := xxh3_64_hexdigest(text.encode())[:_ID_LENGTH]) in claims:
        text += "+"
    return id
