"""What a template's supervisor and its worker say to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prefect_builders.engine.report import Counts, Failure
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner import Work


class Verdict(NamedTuple):
    """Why an item failed, for the next pass to record without running it again."""

    error: str
    retryable: bool = False
    traceback: str = ""

    @classmethod
    def unstorable(cls, reason: str) -> Verdict:
        return cls(f"the result cannot be stored: {reason}")


@dataclass(frozen=True, kw_only=True)
class Brief:
    """The supervisor's orders. Items are known by their position in the chunk."""

    work: Mapping[int, Work]
    tag: Tag
    verdicts: Mapping[int, Verdict]
    last_attempt: bool
    probes: int
    check_written: bool


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The worker's news: items done for good, postponed, condemned, or given up to others."""

    counts: Counts = field(default_factory=Counts)
    done: Sequence[int] = ()
    postponed: Mapping[int, Failure] = field(default_factory=dict)
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    given_up: Sequence[int] = ()
    suspended: bool = False
