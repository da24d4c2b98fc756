"""The options of one run."""

from __future__ import annotations

import math
from dataclasses import dataclass

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.values import Document

MAX_WORKERS = 1_024
MAX_CHUNKS = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a builder.

    Attributes
    ----------
    full : bool
        Rebuild documents that are not stale too.
    retry_failed : bool, optional
        Redo what failed in earlier runs. By default a template's own `retry_failed` decides, and
        a hand-written builder starts afresh.
    take_over : bool
        Replace documents that another builder, or no builder, wrote under this builder's keys.
    allow_deletes : bool
        Delete or orphan more documents than the builder's `max_delete`.
    keep_results : bool
        Accept the present documents after an edit of the code that changes no result.
    query : dict, optional
        Build only what derives from source documents that match.
    limit : int, optional
        Build at most this many items, as a trial.
    chunks : int, optional
        The number of chunks. By default it follows the work.
    workers : int, optional
        The number of worker processes. By default, one for each core.
    retries : int
        Further attempts at a failed chunk, and at a failed write.
    retry_delay : float
        Seconds before the first retry. It doubles each time, with jitter.
    chunk_timeout : float, optional
        Seconds after which an attempt at a chunk is killed.
    max_failures : int or float
        The failed items that a successful run may have: a number, or a share such as 0.01.
    """

    full: bool = False
    retry_failed: bool | None = None
    take_over: bool = False
    allow_deletes: bool = False
    keep_results: bool = False
    query: Document | None = None
    limit: int | None = None
    chunks: int | None = None
    workers: int | None = None
    retries: int = 2
    retry_delay: float = 1.0
    chunk_timeout: float | None = None
    max_failures: float = 0

    def __post_init__(self) -> None:
        check_number("limit", self.limit, least=1)
        check_number("chunks", self.chunks, least=1, most=MAX_CHUNKS)
        check_number("workers", self.workers, least=1, most=MAX_WORKERS)
        check_number("retries", self.retries, least=0, most=50)
        check_count_or_share("max_failures", self.max_failures)
        check_number("retry_delay", self.retry_delay, least=0, whole=False)
        check_number("chunk_timeout", self.chunk_timeout, least=0, whole=False)
        if not isinstance(self.query, dict | None):
            raise ConfigurationError(f'query must be like {{"type": "fruit"}}, not {self.query!r}.')

    def failures_allowed(self, items: int) -> int:
        """How many of a builder's items may be failed in a successful run."""
        limit = self.max_failures
        return int(limit if limit >= 1 else round(limit * items, 6))


def check_count_or_share(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and value >= 0 and (value < 1 or value % 1 == 0)):
        raise ConfigurationError(
            f"{name} must be a whole number, 0 or more, or a share such as 0.01, not {value!r}."
        )


def check_number(
    name: str, value: object, *, least: int, most: float = math.inf, whole: bool = True
) -> None:
    """Refuse anything but None or a number in the range."""
    number = isinstance(value, int) or (isinstance(value, float) and not whole)
    if value is None or (number and least <= value <= most):  # type: ignore[operator]
        return
    kind = "a whole number" if whole else "a number of seconds"
    bounds = f"{least} or more" if most == math.inf else f"from {least} to {most:,}"
    raise ConfigurationError(f"{name} must be {kind}, {bounds}, not {value!r}.")
