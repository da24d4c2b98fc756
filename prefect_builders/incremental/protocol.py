"""What planning needs from the options of a run.

The engine's `Options` has these attributes, and describes them. This is a protocol because
`incremental` may not import from `engine`.
"""

from __future__ import annotations

from typing import Protocol

from prefect_builders.stores.documents.values import Document


class PlannerOptions(Protocol):
    """The options of a run that change its plan."""

    @property
    def full(self) -> bool: ...

    @property
    def retry_failed(self) -> bool | None: ...

    @property
    def take_over(self) -> bool: ...

    @property
    def keep_results(self) -> bool: ...

    @property
    def query(self) -> Document | None: ...

    @property
    def limit(self) -> int | None: ...
