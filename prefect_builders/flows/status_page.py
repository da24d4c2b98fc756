"""Each target's status page: an artifact that says whether the target is fresh, and as of when.

Every run adds a version under the target's key, and the UI shows the latest. Several builders may
share a target, so the artifact's metadata carries each builder's last word to the next version.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactCollectionFilter
from prefect.client.schemas.objects import ArtifactCollection

from prefect_builders.engine.report import Report
from prefect_builders.errors import BuildersError, Cancelled, HeldBack
from prefect_builders.flows import server
from prefect_builders.flows.description import collection_name
from prefect_builders.flows.markdown import block, slug, table, text
from prefect_builders.flows.summary import Inputs, counts_of, inputs_of, problems_of
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.maggma.adapter import as_store
from prefect_builders.workers import explain

FRESH = "Fresh"
BUILDING = "Not known: a run has started, and has not ended"
STOPPED = "Not fresh: the last run was cancelled or stopped"
_posting = threading.Lock()
"""A status that waited for the server must not land on top of a later one."""
_BUILDER = "1:"
"""Starts a metadata key that holds a builder's name. The digit is the version of its value."""


@dataclass(frozen=True)
class Status:
    """A short verdict in our own words, and the Markdown that explains it."""

    verdict: str
    details: Sequence[str] = ()
    as_of: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC")


def after_report(report: Report, inputs: Inputs, started: Status) -> Status:
    """A good run vouches for the sources as they were when it started."""
    details = [counts_of(report), *problems_of(report), *inputs_of(inputs)]
    if why := _why_not_fresh(report, inputs):
        return Status(f"Not fresh: {why}", details)
    if inputs.options.query or inputs.options.limit:
        return Status("Not known: the last run had a query or a limit", details)
    return Status(FRESH, details, started.as_of)


def _why_not_fresh(report: Report, inputs: Inputs) -> str:
    failed = report.failed + report.failed_earlier
    reasons = {
        f"{failed:,} failed": failed,
        "a check failed": report.failed_checks,
        "the last run failed": not (report.ok or failed or report.failed_checks),
        f"{report.unfinished:,} not reached": report.unfinished,
        f"{report.left_out:,} waiting on an upstream failure": report.left_out,
        "built with other parameters than the code's": inputs.changed and report.built,
    }
    return ", ".join(words for words, applies in reasons.items() if applies)


def after_error(error: BaseException) -> Status:
    if not isinstance(error, Exception):  # a signal, which is also how a worker cancels
        return Status(STOPPED)
    if isinstance(error, HeldBack):
        return Status("Not fresh: waiting on an upstream check", [block(str(error))])
    verdict = STOPPED if isinstance(error, Cancelled) else "Not fresh: the last run failed"
    return Status(verdict, [block(str(explain(error)))])


@dataclass(frozen=True)
class _Line:
    """What the page remembers of one builder."""

    verdict: str
    as_of: str
    last_fresh: str = ""


def post(builder: str, targets: Iterable[Any], status: Status) -> None:
    """Put a builder's status on the page of each of its targets."""

    def requests(client: SyncPrefectClient) -> None:
        with _posting:
            for target in targets:
                _post(client, builder, target, status)

    server.save("the status page", requests)


def _post(client: SyncPrefectClient, builder: str, target: Any, status: Status) -> None:
    key, latest = _page_of(client, target)
    kept = (latest and latest.metadata_) or {}
    lines = {
        name.removeprefix(_BUILDER): _Line(**json.loads(line))
        for name, line in kept.items()
        if name.startswith(_BUILDER)
    }
    earlier = lines[builder].last_fresh if builder in lines else ""
    lines[builder] = _Line(
        status.verdict, status.as_of, status.as_of if status.verdict == FRESH else earlier
    )
    fresh = sum(line.verdict == FRESH for line in lines.values())
    verdict = (
        status.verdict if len(lines) == 1 else f"{fresh} of its {len(lines)} builders are fresh"
    )
    rows = [
        [text(n), each.verdict, each.as_of, each.last_fresh or "not recorded"]
        for n, each in lines.items()
    ]
    run = server.this_run()
    page = [
        f"## {verdict}",
        f"The status of {text(as_store(target).name)}, as of {status.as_of}.",
        table(["builder", "status", "as of", "last fresh"], rows),
        *[f"### The run {text(run.name)} of {text(builder)}"] * bool(status.details),
        *status.details,
    ]
    content: dict[str, Any] = {
        "data": "\n\n".join(page),
        "description": f"{verdict}, as of {status.as_of}",
        "metadata_": {_BUILDER + name: json.dumps(asdict(line)) for name, line in lines.items()},
    }
    if latest and latest.flow_run_id == run.id:
        client.update_artifact(latest.latest_id, ArtifactUpdate(**content))
    else:
        client.create_artifact(
            ArtifactCreate(key=key, type="markdown", flow_run_id=run.id, **content)
        )


def links_to(targets: Iterable[Any]) -> str:
    """A search for each target's page. Its whole key may be known only where the build runs."""
    search = "../../artifacts?name="  # from a deployment's page, in whichever UI shows it
    links = dict.fromkeys(
        f"[{text(collection_name(t))}]({search}{_start_of_key(t)})" for t in targets
    )
    return f"Is it fresh? See the status of {', '.join(links)}." if links else ""


def _start_of_key(target: Any) -> str:
    return f"status-{slug(collection_name(target))[:100]}-"


def _page_of(client: SyncPrefectClient, target: Any) -> tuple[str, ArtifactCollection | None]:
    """The target's key, and the latest version of its page.

    The key ends in a digest of the address, as two databases may have collections of one name.
    """
    store, start = as_store(target), _start_of_key(target)
    like: dict[str, Any] = {"key": {"like_": start}}
    pages = client.read_latest_artifacts(artifact_filter=ArtifactCollectionFilter(**like))
    pages = [page for page in pages if page.key.rpartition("-")[0] == start[:-1]]
    try:
        address = store.name if type(store) is MemoryStore else store.identity
        key = start + hashlib.sha256(ascii(address).encode()).hexdigest()[:8]
    except BuildersError:  # the address is a secret that cannot be read, which will fail the run
        flow = server.this_run().flow_id
        ours = (
            p
            for p in pages
            if p.flow_run_id and client.read_flow_run(p.flow_run_id).flow_id == flow
        )
        key = next((page.key for page in ours), f"{start}unknown")
    return key, next((page for page in pages if page.key == key), None)
