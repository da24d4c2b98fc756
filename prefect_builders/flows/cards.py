"""A run's own artifacts, as the cards on its Artifacts tab, over all the attempts at the run."""

from __future__ import annotations

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter

from prefect_builders.flows import server
from prefect_builders.flows.markdown import name_on_card, short_digest, slug

SUMMARY = "summary"
EARLIER = "Earlier attempt. "
_LONGEST_NAME_IN_KEY = 200


def save_summary(name: str, outcome: str, markdown: str) -> None:
    """Save the summary of the run in progress. `outcome` is a few words of our own for its card."""
    run = server.this_run()
    attempt = f", attempt {run.run_count}" if run.run_count > 1 else ""
    summary = ArtifactCreate(
        key=summary_key(name),
        type="markdown",
        description=f"{name_on_card(name)}Summary{attempt}: {outcome}",
        data=markdown,
        flow_run_id=run.id,
    )
    server.save("the summary", lambda client: client.create_artifact(summary))


def summary_key(name: str) -> str:
    """Return the key under which the Artifacts page keeps a builder's summaries together."""
    latin_part = slug(name)[:_LONGEST_NAME_IN_KEY]
    # A key has only Latin letters, so a digest has to stand for any others.
    digest = "" if name.isascii() else short_digest(name)
    return "-".join(part for part in (latin_part, digest, SUMMARY) if part)


def set_aside_earlier_attempts() -> None:
    """As a retry starts, say on the run's summaries and progress bars that they are outdated."""
    run = server.this_run()
    if run.run_count < 2:
        return

    def requests(client: SyncPrefectClient) -> None:
        own: dict[str, Any] = {"flow_run_id": {"any_": [run.id]}}
        for card in client.read_artifacts(artifact_filter=ArtifactFilter(**own)):
            description = card.description or ""
            is_ours = card.type == "progress" or (card.key or "").endswith(SUMMARY)
            if is_ours and not description.startswith(EARLIER):
                client.update_artifact(card.id, ArtifactUpdate(description=EARLIER + description))

    server.save("the marks on earlier attempts", requests)
