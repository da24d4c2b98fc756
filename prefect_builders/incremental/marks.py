"""The `_build` field, which says who built a target document, with what, and from what.

Format 1 is `{"tag": "1:<owner>:<fingerprint>:<run>:<attempt>:ok", "rev": ..., "version": ...}`.
The tag is one string so that one small index entry answers all that planning asks.
"""

from __future__ import annotations

import hashlib
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

FORMAT = 1
FIELD = "_build"
TAG = "_build.tag"
REVISION = "_build.rev"
FAILED = ":failed"
BOOKKEEPING = (FIELD, "_bt", "_process_time")

Revision = datetime | str
"""A source's `last_updated` where that says it all, and otherwise a digest that starts with #."""


class Tag(NamedTuple):
    owner: str
    fingerprint: str
    run: str
    attempt: str
    failed: bool = False

    def __str__(self) -> str:
        outcome = FAILED if self.failed else ":ok"
        return f"{FORMAT}:{self.owner}:{self.fingerprint}:{self.run}:{self.attempt}{outcome}"


@lru_cache(maxsize=4096)
def parse_tag(text: str) -> Tag:
    match text.split(":"):
        case ["1", owner, fingerprint, run, attempt, outcome]:
            return Tag(owner, fingerprint, run, attempt, outcome != "ok")
    raise ConfigurationError(
        f"a document's {TAG} is {text[:80]!r}, but this release reads format {FORMAT}. "
        "Upgrade prefect-builders."
    )


def tag_of(document: Document) -> str:
    mark = document.get(FIELD)
    return mark.get("tag", "") if isinstance(mark, dict) else ""


def is_failure(document: Document) -> bool:
    """Whether the document is a failure record, of ours or of maggma's."""
    if tag := tag_of(document):
        return tag.endswith(FAILED)
    return "_bt" in document and "error" in document and document.get("state") == "failed"


def is_live(document: Document) -> bool:
    """Whether the document counts downstream, as failure records and marked orphans do not."""
    if tag := tag_of(document):
        return not tag.endswith((":failed", ":orphan"))
    return not is_failure(document)


def combined(*parts: Any) -> str:
    """One revision that differs whenever any of the parts does."""
    return "#" + hashlib.blake2b(to_bson({"": parts}), digest_size=12).hexdigest()


def same_revision(expected: Revision, stored: Any) -> bool:
    """Compare as instants too, since some stores hand a date back in another form."""
    if expected == stored or isinstance(expected, str):
        return bool(expected == stored)
    try:
        return expected == to_datetime(stored)
    except ValueError:
        return False


def new_mark(tag: Tag, revision: Revision | None, version: Any) -> Document:
    return {
        "tag": str(tag),
        "rev": revision,
        "version": tag.fingerprint if version is None else version,
    }
