"""What planning needs from a template, and from the options of a run."""

from __future__ import annotations

import logging
from typing import Any, Protocol

from prefect_builders.incremental.expiry import Expires
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.stores.documents.values import Document


class Plannable(Protocol):
    name: str
    version: Any
    logger: logging.Logger
    retry_failed: bool
    delete_orphans: bool | None
    expires: Expires | None
    compare_content: bool | None
    archive: bool
    max_delete: float

    def build_lineage(self) -> Lineage: ...

    def build_target(self) -> Target: ...

    def build_fingerprint(self) -> TemplateFingerprint: ...

    def build_identity(self) -> Identity: ...

    def build_listed(self) -> list[Identity]:
        """The other builders of its target that are listed with it."""


class PlanOptions(Protocol):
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
