"""The one definition of fresh. The `status` command, the status page and the events all use it.

A `Status` is made of facts, and works out its verdict from them alone. The facts come from the
stores, or from a run or a watch that has just found them there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

FRESH = "Fresh"


class Problem(NamedTuple):
    """One reason why a target is not fresh.

    Attributes
    ----------
    brief : str
        A few words of our own, with none of the user's text.
    in_full : str
        The same reason, with any names and error messages.
    is_delay : bool
        Whether it is only work that a run has yet to do, and not a fault.
    """

    brief: str
    in_full: str
    is_delay: bool = False


@dataclass(frozen=True, kw_only=True)
class Status:
    """One builder at one time. All times are in UTC.

    Attributes
    ----------
    fresh : bool
    problems : list of str
        Why it is not `fresh`, in words.
    as_of : datetime
        The verdict covers all changes until then, and none after.
    lag_seconds : float, optional
        The longest that a change may have been waiting. None if the target was never right.
    last_right : datetime, optional
        The start of the last run that ended well and left nothing stale.
    last_built : datetime, optional
        The end of the last run that built or removed something.
    last_run, last_run_ok, last_run_seconds
        The end of the last run, whether it ended well, and how long it took.
    stale, to_remove : int, optional
        Items to build, and documents to remove or mark. None for a hand-written builder.
    failed : int, optional
        Items whose last attempt failed.
    left_out : int
        Source documents that are failure records of a builder upstream.
    failed_checks, check_errors, unchecked
        The names of the checks that failed, their errors by name, and the checks yet to run.
    waiting_on : list of str
        The builders before it that are not fresh.
    held_back : list of str
        Why it may not run: each check that one of its sources has failed.
    error : str
        What would stop a run.
    unproven : str
        Why a hand-written builder's runs do not vouch for its target, in our own words.
    behind : bool
        Whether its watch has let changes wait for longer than it should.
    """

    builder: str
    targets: Sequence[str] = ()
    fresh: bool = field(init=False)
    problems: list[str] = field(init=False)
    as_of: datetime
    lag_seconds: float | None = None
    last_right: datetime | None = None
    last_built: datetime | None = None
    last_run: datetime | None = None
    last_run_ok: bool | None = None
    last_run_seconds: float | None = None
    stale: int | None = None
    to_remove: int | None = None
    failed: int | None = None
    left_out: int = 0
    failed_checks: list[str] = field(init=False)
    check_errors: Mapping[str, str] = field(default_factory=dict)
    unchecked: Sequence[str] = ()
    waiting_on: Sequence[str] = ()
    held_back: Sequence[str] = ()
    error: str = ""
    unproven: str = ""
    behind: bool = False

    def __post_init__(self) -> None:
        problems = [problem.in_full for problem in problems_of(self)]
        object.__setattr__(self, "problems", problems)
        object.__setattr__(self, "fresh", not problems)
        object.__setattr__(self, "failed_checks", list(self.check_errors))

    @property
    def verdict(self) -> str:
        """The verdict in a line that has none of the user's text, as in "Not fresh: 3 stale"."""
        if self.fresh:
            return FRESH
        briefs = dict.fromkeys(problem.brief for problem in problems_of(self))
        return f"Not fresh: {', '.join(briefs)}"

    def is_within(self, max_age: float) -> bool:
        """Say whether nothing is at fault, and no change has waited over `max_age` seconds."""
        if self.lag_seconds is None or self.lag_seconds > max_age:
            return False
        return all(problem.is_delay for problem in problems_of(self))


def problems_of(status: Status) -> Iterator[Problem]:
    """Yield all that keeps a target from being fresh."""
    if status.error:
        yield Problem("an error stops its runs", status.error)
    if status.behind:
        yield _plain(f"{status.lag_seconds or 0:,.0f} s behind", is_delay=True)
    if status.stale:
        yield _plain(f"{status.stale:,} stale", is_delay=True)
    if status.to_remove:
        yield _plain(f"{status.to_remove:,} to remove", is_delay=True)
    if status.failed:
        yield _plain(f"{status.failed:,} failed")
    if status.left_out:
        yield _plain(f"{status.left_out:,} waiting on an upstream failure")
    for name, error in status.check_errors.items():
        yield Problem("a check failed", f"the check {name} failed: {error}")
    for name in status.unchecked:
        yield Problem("a check is yet to run", f"the check {name} is yet to run", is_delay=True)
    if status.unproven:
        yield _plain(status.unproven, is_delay=True)
    if status.waiting_on:
        names = " and ".join(status.waiting_on)
        yield Problem("waiting on an earlier step", f"waiting on {names}", is_delay=True)
    for why in status.held_back:
        yield Problem("waiting on an upstream check", why)


def _plain(words: str, is_delay: bool = False) -> Problem:
    """Return a problem whose brief and full wordings are the same."""
    return Problem(words, words, is_delay)
