"""What a stage was planned for, so that a later step can tell that the plan no longer holds.

The steps of a run are separate jobs, and the code may be edited or run again between them.
`prechunk` stores a `Basis`, and `process` and `finalize` compare it with the builder they have.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from prefect_builders.engine.definition import require_template
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import Fingerprint, digest, fingerprint
from prefect_builders.incremental.fingerprint.parameters import attribute_for
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.record import BuilderVersion
from prefect_builders.incremental.plan import first_few
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class Basis:
    """One stage of a builder, as it was planned.

    Attributes
    ----------
    fingerprint : Fingerprint
        The fingerprint of its code and values, without the stores that the code reads. Those may
        change, as in any run.
    scope : str
        A digest of its stores and its query.
    orphans : dict
        A template's settings for orphans, under which the plan was held against `max_delete`.
    owner : str
        A template's id in its target's manifest.
    version : BuilderVersion, optional
        What the plan has recorded there. None for a builder that keeps no manifest.
    """

    fingerprint: Fingerprint
    scope: str
    orphans: Document
    owner: str = ""
    version: BuilderVersion | None = None

    @classmethod
    def of(cls, stage: Definition) -> Self:
        if not stage.is_incremental:
            stores = [store.identity for store in stage.stores]
            scope = digest([stores, query_of(stage.builder)])
            return cls(fingerprint=fingerprint(stage.builder, {}), scope=scope, orphans={})
        template = require_template(stage)
        return cls(
            fingerprint=fingerprint(template.builder, template.result_settings()),
            scope=template.identify().scope_digest,
            orphans={"archive": template.archive, "delete_orphans": template.delete_orphans},
        )

    def with_records(self, records: Records) -> Self:
        """Return the basis with the builder's id and version from the manifest."""
        version = records.manifest.version if records.lasting else None
        return replace(self, owner=records.target.owner, version=version)

    def check_builder(self, stage: Definition, name: str, run: str) -> None:
        """Refuse a builder that has other code, settings or stores than were planned."""
        now = self.of(stage)
        refusal = f"{name} is not as it was when run {run} was planned"
        if now.fingerprint.digest != self.fingerprint.digest or now.orphans != self.orphans:
            parts = first_few(self._parts_unlike(now))
            other_remedy = "" if self.owner else 'set build_mode = "one process" or, '
            raise ConfigurationError(
                f"{refusal}. It differs in: {parts or 'its code'}. Give every machine the same "
                "code, or plan again. If a value differs in each process, such as the time, "
                f"{other_remedy}if it is harmless, name it in untracked."
            )
        if now.scope != self.scope:
            raise ConfigurationError(
                f"{refusal}: it has other stores, or another query. Give every machine the same "
                "addresses, or plan again."
            )

    def _parts_unlike(self, other: Basis) -> list[str]:
        own_parts = {**self.fingerprint.parts, **self.orphans}
        other_parts = {**other.fingerprint.parts, **other.orphans}
        names = own_parts | other_parts
        return [name for name in names if own_parts.get(name) != other_parts.get(name)]

    def check_manifest(self, stage: Definition, name: str, run: str) -> None:
        """Refuse a plan that a run of another version has replaced."""
        if self.version is None:
            return
        with closing(stage.targets[0].sibling(manifest.SUFFIX, manifest.KEY)) as store:
            latest, _ = manifest.stored_manifest(store, self.owner)
        if latest is None or latest.has_other_version([self.version]):
            raise ConfigurationError(
                f"{name} has run with other code or another query since run {run} was planned, so "
                "the plan no longer holds. Plan again."
            )


def query_of(builder: UserBuilder) -> Document | None:
    """Return the builder's own query, if it has one that is fixed."""
    query = getattr(builder, attribute_for(builder, "query") or "query", None)
    return query if isinstance(query, dict) else None
