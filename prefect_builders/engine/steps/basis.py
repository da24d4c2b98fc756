"""What a stage was planned for, so that a later step can tell that the plan no longer holds."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from prefect_builders.engine.definition import require_template
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import Fingerprint, digest, fingerprint
from prefect_builders.incremental.fingerprint.parameters import attribute_for
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.records import Records
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.values import Document

PARTS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Basis:
    """One stage of a builder, as it was planned.

    Attributes
    ----------
    fingerprint : Fingerprint
        Of its code and values. The stores that the code reads may change, as in any run.
    scope : str
        A digest of its stores and its query.
    orphans : dict
        A template's settings for orphans, under which the plan was held against `max_delete`.
    owner, recorded : str
        A template's id, and a digest of its manifest. A run with other code changes that.
    """

    fingerprint: Fingerprint
    scope: str
    orphans: Document
    owner: str = ""
    recorded: str = ""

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
        recorded = _digest_of(records.manifest) if records.lasting else ""
        return replace(self, owner=records.target.owner, recorded=recorded)

    def check(self, stage: Definition, name: str, run: str, is_recorded: bool) -> None:
        """Refuse another builder than was planned, and a plan that a later run has replaced.

        The manifest can tell of the latter once the stage `is_recorded` there.
        """
        now, refusal = self.of(stage), f"{name} is not as it was when run {run} was planned"
        if now.fingerprint.digest != self.fingerprint.digest or now.orphans != self.orphans:
            old, new = ({**each.fingerprint.parts, **each.orphans} for each in (self, now))
            parts = [part for part in old | new if old.get(part) != new.get(part)]
            unsplit = "" if self.owner else 'set build_mode = "one process" or, '
            raise ConfigurationError(
                f"{refusal}. It differs in: {', '.join(parts[:PARTS_NAMED]) or 'its code'}. Give "
                "every machine the same code, or plan again. If a value differs in each process, "
                f"such as the time, {unsplit}if it is harmless, name it in untracked."
            )
        if now.scope != self.scope:
            raise ConfigurationError(
                f"{refusal}: it has other stores, or another query. Give every machine the same "
                "addresses, or plan again."
            )
        if (
            is_recorded
            and self.recorded
            and self.recorded not in _recorded_beside(stage.targets[0])
        ):
            raise ConfigurationError(
                f"{name} has run with other code or another query since run {run} was planned, so "
                "the plan no longer holds. Plan again."
            )


def query_of(builder: Any) -> Document | None:
    query = getattr(builder, attribute_for(builder, "query") or "query", None)
    return query if isinstance(query, dict) else None


def _recorded_beside(target: Any) -> list[str]:
    with closing(as_store(target).sibling(manifest.SUFFIX, manifest.KEY)) as store:
        return list(map(_digest_of, manifest.read_manifests(store)))


def _digest_of(record: manifest.Manifest) -> str:
    return digest([record.owner, *record.version])
