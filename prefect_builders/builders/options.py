"""The options of one run."""

from __future__ import annotations

import math
from dataclasses import dataclass

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.values import Document

MAX_WORKERS = 1_024
MAX_CHUNKS = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a builder.

    Attributes
    ----------
    full : bool
        Rebuild documents that are not stale too.
    retry_failed : bool
        Redo what failed in earlier runs.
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
    max_failures : int
        The number of failed items that a successful run may have.
    """

    full: bool = False
    retry_failed: bool = False
    query: Document | None = None
    limit: int | None = None
    chunks: int | None = None
    workers: int | None = None
    retries: int = 2
    retry_delay: float = 1.0
    chunk_timeout: float | None = None
    max_failures: int = 0

    def __post_init__(self) -> None:
        check_number("limit", self.limit, least=1)
        check_number("chunks", self.chunks, least=1, most=MAX_CHUNKS)
        check_number("workers", self.workers, least=1, most=MAX_WORKERS)
        check_number("retries", self.retries, least=0, most=50)
        check_number("max_failures", self.max_failures, least=0)
        check_number("retry_delay", self.retry_delay, least=0, whole=False)
        check_number("chunk_timeout", self.chunk_timeout, least=0, whole=False)
        if not isinstance(self.query, dict | None):
            raise ConfigurationError(f'query must be like {{"type": "fruit"}}, not {self.query!r}.')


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
