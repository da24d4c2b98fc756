"""The `_build` field, or mark: who built a target document, with what code, and from what.

The architecture page lists its fields. The tag is one string so that one small index entry
answers all that a scan asks.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Container, Sequence
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

FORMAT = 3
FIELD = "_build"
TAG = "_build.tag"
REVISION = "_build.rev"
READ = "_build.read"
WRITTEN = "_build.out"
BOOKKEEPING = frozenset({FIELD, "_bt", "_process_time"})
LINKS = "_build.from"
NOT_CONTENT = frozenset({"_id", *BOOKKEEPING})
STATE_FIELDS = (TAG, "_bt", "state", "error")
"""What `is_failure` and `is_live` look at."""

IDS = "@"
"""In `read`, it joins the digest of the content to that of the `_id`s that came with it."""
_IDS_PART = re.compile(IDS + "[0-9a-f]*")

digest_of_elements = xxh3_64_hexdigest
"""The digest of content, from its BSON without the length before it and the zero after it."""

Revision = datetime | str
"""A source's `last_updated` where that says it all, and otherwise a digest that starts with #."""


class State(StrEnum):
    OK = "ok"
    FAILED = "failed"
    ORPHAN = "orphan"
    ARCHIVED = "archived"
    """An archive's orphan, which goes on counting downstream."""


class Tag(NamedTuple):
    """`run` is the same for every attempt at one flow run, and `attempt` is not."""

    owner: str
    fingerprint: str
    run: str
    attempt: str
    state: State = State.OK

    def __str__(self) -> str:
        return ":".join([str(FORMAT), *self])


@lru_cache(maxsize=4096)
def parse_tag(text: str) -> Tag:
    """Formats 1 and 2 had the same tag, the former with only the states `ok` and `failed`."""
    match text.split(":"):
        case ["1" | "2" | "3", owner, fingerprint, run, attempt, state] if state in list(State):
            return Tag(owner, fingerprint, run, attempt, State(state))
    raise ConfigurationError(
        f"a document's {TAG} is {text[:80]!r}, but this release reads up to format {FORMAT}. "
        "Upgrade prefect-builders."
    )


def owned_by(owner: str, state: str = "") -> Document:
    """Criteria for one builder's documents, or for those of them in one state."""
    return {TAG: {"$regex": f"^[123]:{owner}:" + (state and f".*:{state}$")}}


def tag_of(document: Document) -> str:
    mark = document.get(FIELD)
    return mark.get("tag", "") if isinstance(mark, dict) else ""


def owner_of(document: Document) -> str:
    return parse_tag(text).owner if (text := tag_of(document)) else ""


def result_of(document: Document) -> str:
    """Text that differs whenever a builder gives the document other content. Empty if none did."""
    mark = document.get(FIELD)
    return mark.get("out") or mark.get("tag") or "" if isinstance(mark, dict) else ""


def is_failure(document: Document) -> bool:
    """Whether the document is a failure record, of ours or of maggma's."""
    if tag := tag_of(document):
        return tag.endswith(":failed")
    return "_bt" in document and "error" in document and document.get("state") == "failed"


def is_placeholder(document: Document) -> bool:
    """Whether the document only records that a flat map's item has no outputs."""
    return bool(tag_of(document)) and document[FIELD].get("of") == 0


def is_live(document: Document) -> bool:
    """Whether the document counts downstream, as failure records and marked orphans do not."""
    if tag := tag_of(document):
        return not tag.endswith((":failed", ":orphan"))
    return not is_failure(document)


def content_digest(document: Document, left_out: Container[str] = NOT_CONTENT) -> str:
    content = {name: value for name, value in document.items() if name not in left_out}
    return digest_of_elements(to_bson(content, fallback=repr)[4:-1])


def digest_in(mark: Document) -> str | None:
    """The digest that the content had when it was marked.

    A failure record has none. Nor has what a non-idempotent `update_targets` wrote.
    """
    return mark.get("kept") or mark.get("out")


def is_as_written(document: Document) -> bool:
    """False if the content no longer has the digest in its mark."""
    digest = digest_in(document[FIELD]) if tag_of(document) else None
    return not digest or digest == content_digest(document)


def combined(*parts: Any) -> str:
    """One revision that differs whenever any of the parts does."""
    return "#" + hashlib.blake2b(to_bson({"": parts}), digest_size=12).hexdigest()


def combined_read(reads: Sequence[str], combine: Callable[[list[str]], str]) -> str:
    """The `read` of an item of several documents. `combine` is given their digests of content."""
    parts = [read.partition(IDS) for read in reads]
    content = combine([content for content, _, _ in parts])
    ids = "".join([ids for _, _, ids in parts])
    return content + IDS + digest_of_elements(ids.encode()) if ids else content


def same_revision(expected: Revision, stored: Any) -> bool:
    """Whether a stored `rev` or `read` says the same as the present one.

    Dates are compared as instants, since some stores hand one back in another form. A `read` of
    format 2 lacks the digests of the `_id`s, so it is compared without them.
    """
    if expected == stored:
        return True
    if isinstance(expected, str):
        return IDS in expected and bool(_IDS_PART.sub("", expected) == stored)
    try:
        return expected == to_datetime(stored)
    except ValueError:
        return False


def new_mark(tag: Tag, version: Any) -> Document:
    """What all the marks of one run have in common."""
    return {"tag": str(tag), "version": tag.fingerprint if version is None else version}
