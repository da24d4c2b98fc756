"""Each target's status page: an artifact that says whether the target is fresh, and as of when.

Every run adds a version under the target's key, and the UI shows the latest. Several builders may
share a target, so the artifact's metadata carries each builder's row to the next version. This
module only shows a verdict. `engine/inspection/verdict.py` decides it.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from itertools import count
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactCollectionFilter, ArtifactFilter, FlowRunFilter
from prefect.client.schemas.objects import Artifact, ArtifactCollection, FlowRun
from prefect.client.schemas.sorting import ArtifactSort

from prefect_builders.engine.inspection.verdict import FRESH, Status, problems_of
from prefect_builders.errors import BuildersError
from prefect_builders.flows import server
from prefect_builders.flows.description import collection_name
from prefect_builders.flows.markdown import name_on_card, short_digest, slug, table, text
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.stores.generations import LIVE
from prefect_builders.stores.maggma.adapter import as_store

KEY_START = "status-"
HOW_TO_CHECK = (
    "Edits made after that time are not seen here. To check now, start a custom run with "
    "`plan_only` on, or call `prefect-builders status FILE`."
)
ARTIFACTS_IN_A_REQUEST = 200
_ROW_FORMATS = ("1", "2")
"""A builder's key in the metadata is a format, a colon and its name. The last one is written."""
_TARGET = "target"
_COLLECTION = "collection"
_LONGEST_PROBLEM = 2_000
_LONGEST_NAME_IN_KEY = 100
_LONGEST_VERDICT = 250  # Prefect cuts a value of the metadata, which is a whole row, at 500
_posting = threading.Lock()
"""This lock keeps a notice that waited for the server from overwriting a later one."""


@dataclass(frozen=True)
class Notice:
    """What a page is to say of one builder.

    Attributes
    ----------
    verdict : str
        One line, with none of the user's text.
    details : list of str
        Paragraphs of Markdown.
    last_built : datetime, optional
        If it is None, the page keeps the time that it has.
    """

    verdict: str
    details: Sequence[str] = ()
    as_of: datetime = field(default_factory=utc_now)
    last_built: datetime | None = None

    @classmethod
    def of(cls, status: Status, details: Sequence[str] = ()) -> Notice:
        """Return the status's verdict, with the problems that need more words than it has."""
        spelt_out = [
            text(problem.in_full, _LONGEST_PROBLEM)
            for problem in problems_of(status)
            if problem.in_full != problem.brief
        ]
        return cls(status.verdict, [*spelt_out, *details], status.as_of, status.last_built)

    @classmethod
    def not_known(cls, why: str, details: Sequence[str] = ()) -> Notice:
        return cls(f"Not known: {why}", details)


@dataclass(frozen=True)
class _BuilderRow:
    """What the page remembers of one builder. Format 1 has only the first three fields."""

    verdict: str
    as_of: str
    last_fresh: str = ""
    last_built: str = ""
    deployment: str = ""


@dataclass(frozen=True)
class _StatusPage:
    """A target's page: its key, the target's long and short names, and the latest version."""

    key: str
    target: str
    collection: str
    latest: ArtifactCollection | None


def post(builder: str, targets: Iterable[Any], notice: Notice, run: FlowRun) -> None:
    """Put a notice on the page of each of a builder's targets. `run` gets the new versions.

    A staged target has no page, because its readers are to come.
    """
    live = [target for target in targets if as_store(target).generation == LIVE]

    def requests(client: SyncPrefectClient) -> None:
        with _posting:
            for target in live:
                _save(client, _page_of(client, target, run), [builder], notice, run)

    server.save("the status page", requests)


def post_for_deployment(client: SyncPrefectClient, notice: Notice, run: FlowRun) -> None:
    """Put a notice in each row that the run's deployment has written. It needs no builder."""
    assert run.deployment_id
    for key, own in _last_versions_by(client, run.deployment_id).items():
        rows = _rows_in(own)
        # A row of format 1 names no deployment, so it may be this one's.
        own_rows = ("", str(run.deployment_id))
        builders = [name for name, row in rows.items() if row.deployment in own_rows]
        names = own.metadata_ or {}
        latest = _latest(client, key)
        page = _StatusPage(key, names.get(_TARGET, key), names.get(_COLLECTION, key), latest)
        _save(client, page, builders, notice, run)


def links_to(targets: Iterable[Any]) -> str:
    """Return a sentence that links to each target's page, for a deployment's description.

    Each link is a search, because a page's whole key may be known only where the build runs.
    """
    search = "../../artifacts?name="  # from a deployment's page, in whichever UI shows it
    links = dict.fromkeys(
        f"[{text(collection_name(target))}]({search}{_start_of_key(target)})" for target in targets
    )
    return f"Is it fresh? See the status of {', '.join(links)}." if links else ""


def _save(
    client: SyncPrefectClient, page: _StatusPage, builders: list[str], notice: Notice, run: FlowRun
) -> None:
    """Save a version of the page with the notice in these builders' rows, and the rest kept."""
    rows = _rows_in(page.latest)
    for builder in builders:
        rows[builder] = _updated(rows.get(builder), notice, run)
    verdict = notice.verdict
    if len(rows) > len(builders):
        fresh = sum(row.verdict == FRESH for row in rows.values())
        verdict = f"{fresh} of its {len(rows)} builders are fresh"
    as_of = _in_words(notice.as_of)
    paragraphs = [
        f"## {verdict}",
        f"The status of {text(page.target)}, as of {as_of}. {HOW_TO_CHECK}",
        _table_of(rows),
    ]
    if notice.details:
        paragraphs.append(f"### The run {text(run.name)} of {', '.join(map(text, builders))}")
        paragraphs += notice.details
    metadata = {_TARGET: page.target, _COLLECTION: page.collection}
    for name, row in rows.items():
        metadata[f"{_ROW_FORMATS[-1]}:{name}"] = json.dumps(asdict(row))
    content: dict[str, Any] = {
        "data": "\n\n".join(paragraphs),
        "description": f"{name_on_card(page.collection)}{verdict}, as of {as_of}",
        "metadata_": metadata,
    }
    if page.latest and page.latest.flow_run_id == run.id:
        client.update_artifact(page.latest.latest_id, ArtifactUpdate(**content))
        return
    card = ArtifactCreate(key=page.key, type="markdown", flow_run_id=run.id, **content)
    _remove_other_cards(client, client.create_artifact(card))


def _remove_other_cards(client: SyncPrefectClient, card: Artifact) -> None:
    """Leave a run one version of a page, even if other runs added some since its last."""
    same: dict[str, Any] = {
        "key": {"any_": [card.key]},
        "flow_run_id": {"any_": [card.flow_run_id]},
    }
    for other in client.read_artifacts(artifact_filter=ArtifactFilter(**same)):
        if other.id != card.id:
            client.delete_artifact(other.id)


def _updated(row: _BuilderRow | None, notice: Notice, run: FlowRun) -> _BuilderRow:
    """Return the builder's row after the notice. Times that the notice lacks are kept."""
    row = replace(
        row or _BuilderRow(verdict="", as_of=""),
        verdict=notice.verdict[:_LONGEST_VERDICT],
        as_of=_in_words(notice.as_of),
        deployment=str(run.deployment_id or "none"),
    )
    if notice.verdict == FRESH:
        row = replace(row, last_fresh=row.as_of)
    if notice.last_built:
        row = replace(row, last_built=_in_words(notice.last_built))
    return row


def _table_of(rows: dict[str, _BuilderRow]) -> str:
    """Return the page's table, which has one row for each builder."""
    missing = "not recorded"
    cells = [
        [text(name), row.verdict, row.as_of, row.last_fresh or missing, row.last_built or missing]
        for name, row in rows.items()
    ]
    return table(["builder", "status", "as of", "last fresh", "last built"], cells)


def _in_words(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _rows_in(version: Artifact | ArtifactCollection | None) -> dict[str, _BuilderRow]:
    """Return the rows in the metadata of a page's version, by the builder's name."""
    metadata = (version and version.metadata_) or {}
    rows = {}
    for key, value in metadata.items():
        row_format, _, builder = key.partition(":")
        if row_format in _ROW_FORMATS:
            rows[builder] = _BuilderRow(**json.loads(value))
    return rows


def _start_of_key(target: Any) -> str:
    """Return a page's key without its final digest, as in `status-items-`."""
    return f"{KEY_START}{slug(collection_name(target))[:_LONGEST_NAME_IN_KEY]}-"


def _page_of(client: SyncPrefectClient, target: Any, run: FlowRun) -> _StatusPage:
    """Find a target's page. Its key ends in a digest, as two databases may share a name."""
    store = as_store(target)
    start = _start_of_key(target)
    try:
        address = store.name if type(store) is MemoryStore else store.identity
        key = start + short_digest(address)
    except BuildersError:  # the address is a secret that cannot be read, which will fail the run
        key = _key_used_before(client, start, run.flow_id)
    return _StatusPage(key, store.name, collection_name(target), _latest(client, key))


def _key_used_before(client: SyncPrefectClient, start: str, flow_id: UUID) -> str:
    """Return the key of the page that this flow last wrote for a collection of the same name."""
    like: dict[str, Any] = {"key": {"like_": start}}
    for page in client.read_latest_artifacts(artifact_filter=ArtifactCollectionFilter(**like)):
        name, _, _digest = page.key.rpartition("-")
        if f"{name}-" != start or not page.flow_run_id:
            continue
        if client.read_flow_run(page.flow_run_id).flow_id == flow_id:
            return page.key
    return f"{start}unknown"


def _latest(client: SyncPrefectClient, key: str) -> ArtifactCollection | None:
    """Return the latest version of the page with this key, or None if there is no page."""
    exactly: dict[str, Any] = {"key": {"any_": [key]}}
    pages = client.read_latest_artifacts(artifact_filter=ArtifactCollectionFilter(**exactly))
    return pages[0] if pages else None


def _last_versions_by(client: SyncPrefectClient, deployment: UUID) -> dict[str, Artifact]:
    """Return the last version that the deployment's recent runs gave each page, by its key."""
    pages: dict[str, Any] = {"key": {"like_": KEY_START}}
    runs: dict[str, Any] = {"deployment_id": {"any_": [deployment]}}
    found: dict[str, Artifact] = {}
    for offset in count(0, ARTIFACTS_IN_A_REQUEST):
        known = len(found)
        versions = client.read_artifacts(
            artifact_filter=ArtifactFilter(**pages),
            flow_run_filter=FlowRunFilter(**runs),
            sort=ArtifactSort.CREATED_DESC,
            limit=ARTIFACTS_IN_A_REQUEST,
            offset=offset,
        )
        for version in versions:
            if version.key and _rows_in(version):
                found.setdefault(version.key, version)
        if len(found) == known:  # older runs will only have written the same pages
            break
    return found
