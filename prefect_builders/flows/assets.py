"""Prefect's asset events for the stores that a run read and wrote. Cloud draws them as lineage."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext
from prefect.states import Completed, Failed
from prefect.types.names import MAX_ASSET_KEY_LENGTH, RESTRICTED_ASSET_CHARACTERS

from prefect_builders.engine.door import define, is_incremental
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.report import Report
from prefect_builders.errors import BuildersError
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import MemoryStore, as_store

TOOL = "prefect-builders"
_SCHEME = re.compile(r"([a-z0-9]+)://(.*)", re.DOTALL)
_REFUSED = re.compile(f"[{re.escape(''.join(RESTRICTED_ASSET_CHARACTERS))}]")
_DIGEST_LENGTH = 8


def emit_for_builder(builder: UserBuilder, report: Report | None, status: Status | None) -> None:
    """Emit the events of a builder's run. `report` is None if an error ended it without one."""
    with suppress(BuildersError):  # the run has met the same error, and reports it
        sources = define(builder).find_inputs() if is_incremental(builder) else builder.sources
        emit(sources, builder.targets, bool(report and report.ok), metadata_of(report, status))


def metadata_of(report: Report | None, status: Status | None) -> dict[str, Any]:
    """Return what Cloud shows beside a materialization: the verdict, and the run's counts."""
    verdict = status.verdict if status else "Not known"
    return {"verdict": verdict, **(report.numbers() if report else {})}


def emit(
    sources: Iterable[Any], targets: Iterable[Any], ok: bool, metadata: Mapping[str, Any]
) -> None:
    """Emit what a task of `@materialize` would: a reference or a materialization for each store."""
    try:
        written = set(map(asset_of, targets))
        read = set(map(asset_of, sources))
    except BuildersError:  # an address is a secret that cannot be read, which fails the run
        return
    context = AssetContext(
        direct_asset_dependencies=read - written,
        downstream_assets=written,
        materialized_by=TOOL,
        materialization_metadata={asset.key: dict(metadata) for asset in written},
    )
    context.emit_events(Completed() if ok else Failed())


def asset_of(given: Any) -> Asset:
    """Return a store's asset, whose key is its address, as in `mongodb://db:27017/shop/items`."""
    store = as_store(given)
    # A store in memory has a new identity in each process.
    address = f"memory://{store.name}" if type(store) is MemoryStore else store.identity
    return Asset(key=_as_key(address), properties=AssetProperties(name=store.name))


def _as_key(address: str) -> str:
    """Make the address a key that Prefect accepts. Different addresses keep different keys."""
    parts = _SCHEME.fullmatch(address)
    scheme, place = parts.groups() if parts else ("store", address)
    if scheme == "sqlite":  # whose collection follows the file's path after a #
        place = place.replace("#", "/", 1)
    key = f"{scheme}://{place}"
    if len(key) <= MAX_ASSET_KEY_LENGTH and not _REFUSED.search(key):
        return key
    digest = hashlib.sha256(ascii(address).encode()).hexdigest()[:_DIGEST_LENGTH]
    room = MAX_ASSET_KEY_LENGTH - _DIGEST_LENGTH - 1
    readable_part = _REFUSED.sub("_", key)[:room]
    return f"{readable_part}-{digest}"
