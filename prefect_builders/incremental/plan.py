"""What a run would do, in the form that users see."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from prefect_builders.stores.documents.encoding import to_json


class Reason(StrEnum):
    """Why a target document needs attention."""

    NEW = "new"
    CHANGED = "changed"
    LOOKUP_CHANGED = "look-up changed"
    BUILDER_CHANGED = "builder changed"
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
    notes : tuple of str
        What the counts do not show, such as the part of the builder that has changed.
    """

    builder: str
    to_build: int
    to_delete: int
    unchanged: int
    counts: Mapping[Reason, int]
    samples: Mapping[Reason, list[Any]]
    notes: tuple[str, ...] = ()


def show_key(key: Any, limit: int = 120) -> str:
    """A key as one would write it in a query."""
    text = repr(key) if isinstance(key, str) else to_json(key)
    return text if len(text) <= limit else f"{text[:limit]}…"
