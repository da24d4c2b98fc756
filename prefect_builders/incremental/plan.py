"""What a run would do, in the form that users see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from prefect_builders import withholding
from prefect_builders.stores.documents.encoding import to_json

NAMES_SHOWN = 5


class Reason(StrEnum):
    """Why a target document needs attention."""

    NEW = "new"
    CHANGED = "changed"
    LOOKUP_CHANGED = "look-up changed"
    BUILDER_CHANGED = "builder changed"
    EXPIRED = "expired"
    REPAIRED = "repaired"
    FORCED = "full rebuild"
    FAILED = "failed"
    KEPT = "kept"
    ORPHAN = "orphan"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Plan:
    """What a run would do: counts by reason, with a few keys for each.

    Attributes
    ----------
    to_build, to_delete, unchanged : int or None
        None for a hand-written builder, which finds its items only when it runs.
    kind : str
        "template" or "hand-written".
    mode, mode_reason : str
        Where its methods would run, such as "chunks" or "one process", and why.
    method : str
        How the candidates were found, and why: from change feeds, or by a scan.
    notes : tuple of str
        What the counts do not show, such as the part of the builder that has changed.
    calls, saved : int
        If the function is batched, async, limited or cached: the calls that the run would make if
        none failed, and the items that would get their result from the cache.
    """

    builder: str
    to_build: int | None
    to_delete: int | None
    unchanged: int | None
    counts: Mapping[Reason, int]
    samples: Mapping[Reason, list[Any]]
    notes: tuple[str, ...] = ()
    kind: str = "template"
    mode: str = ""
    mode_reason: str = ""
    method: str = ""
    calls: int = 0
    saved: int = 0


def first_few(names: Sequence[str]) -> str:
    """Return the first names of a list for a message, as in "a, b, c, d, e and 2 more"."""
    shown = ", ".join(names[:NAMES_SHOWN])
    if len(names) <= NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - NAMES_SHOWN} more"


def show_key(key: Any, limit: int = 120) -> str:
    """Return a key as one would write it in a query, cut to `limit` characters."""
    if withholding.is_withholding():
        return withholding.WITHHELD
    text = repr(key) if isinstance(key, str) else to_json(key)
    return text if len(text) <= limit else f"{text[:limit]}…"
