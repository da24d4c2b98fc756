"""The `_build` field, or mark: who built a target document, with what code, and from what.

`docs/reference/formats.md` lists its fields. The main ones are `tag` (who and with what code),
`rev` (the source's revision), and `read` and `out` (digests of the input and of the result). The
tag is one string so that one small index entry answers all that a scan asks.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Sequence
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.older_formats import marks as older_marks
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, order_key

FORMAT = 3
_READABLE_FORMATS = (*older_marks.FORMATS, str(FORMAT))
FIELD = "_build"
TAG = "_build.tag"
REVISION = "_build.rev"
READ = "_build.read"
WRITTEN = "_build.out"
BOOKKEEPING = frozenset({FIELD, "_bt", "_process_time"})
LINKS = "_build.from"
OUTPUTS = "_build.of"
NOT_CONTENT = frozenset({"_id", *BOOKKEEPING})
STATE_FIELDS = (TAG, "_bt", "state", "error")
"""The fields that `is_failure` and `is_live` need."""

IDS = "@"
"""The separator in `read` between the digest of the content and the digest of the `_id`s."""

digest_of_elements = xxh3_64_hexdigest
"""The digest of content, from its BSON without the length before it and the zero after it."""

Revision = datetime | str
"""A source's `last_updated` where that says it all, and otherwise a digest that starts with #."""


class State(StrEnum):
    """What a marked document is: a result, a failure record, or a result whose source has gone."""

    OK = "ok"
    FAILED = "failed"
    ORPHAN = "orphan"
    ARCHIVED = "archived"
    """An archive's orphan, which goes on counting downstream."""


class Tag(NamedTuple):
    """The parts of a mark's `tag`: who wrote the document, with what code, and in which run.

    `run` is the same for every attempt at one flow run, and `attempt` differs for each.
    """

    owner: str
    fingerprint: str
    run: str
    attempt: str
    state: State = State.OK

    def __str__(self) -> str:
        return ":".join([str(FORMAT), *self])


@lru_cache(maxsize=4096)
def parse_tag(text: str) -> Tag:
    """Split a stored tag into its parts. Raise `ConfigurationError` if its format is unknown."""
    match text.split(":"):
        case [tag_format, owner, fingerprint, run, attempt, state]:
            if tag_format in _READABLE_FORMATS and state in list(State):
                return Tag(owner, fingerprint, run, attempt, State(state))
    raise ConfigurationError(
        f"a document's {TAG} is {text[:80]!r}, but this release reads up to format {FORMAT}. "
        "Upgrade prefect-builders."
    )


def owned_by(owner: str, state: str = "") -> Document:
    """Return a query for one builder's documents, or for those of them in one state."""
    pattern = f"^[{''.join(_READABLE_FORMATS)}]:{owner}:"
    if state:
        pattern += f".*:{state}$"
    return {TAG: {"$regex": pattern}}


def tag_of(document: Document) -> str:
    """Return the document's tag as text, or an empty string if it has no mark."""
    mark = document.get(FIELD)
    return mark.get("tag", "") if isinstance(mark, dict) else ""


def owner_of(document: Document) -> str:
    """Return the id of the builder that wrote the document, or an empty string if none did."""
    text = tag_of(document)
    return parse_tag(text).owner if text else ""


def result_of(document: Document) -> str:
    """Return text that changes whenever a builder gives the document other content.

    It is the digest of the result where the mark has one, and otherwise the tag. It is empty if
    the document has no mark.
    """
    mark = document.get(FIELD)
    if not isinstance(mark, dict):
        return ""
    return mark.get("out") or mark.get("tag") or ""


def is_failure(document: Document) -> bool:
    """Return whether the document is a failure record, of ours or of maggma's."""
    if tag := tag_of(document):
        return tag.endswith(":failed")
    return "_bt" in document and "error" in document and document.get("state") == "failed"


def is_placeholder(document: Document) -> bool:
    """Return whether the document only records that an item has no documents."""
    return bool(tag_of(document)) and document[FIELD].get("of") == 0


def is_live(document: Document) -> bool:
    """Return whether builders downstream read the document. They skip failures and orphans."""
    if tag := tag_of(document):
        return not tag.endswith((":failed", ":orphan"))
    return not is_failure(document)


def content_digest(document: Document, left_out: Container[str] = NOT_CONTENT) -> str:
    """Return the digest of the document's fields, apart from those that are `left_out`."""
    content = {name: value for name, value in document.items() if name not in left_out}
    return digest_of_elements(to_bson(content, fallback=repr)[4:-1])


def digest_in(mark: Document) -> str | None:
    """Return the digest that the content had when it was marked.

    A failure record has none. Nor has what a non-idempotent `update_targets` wrote.
    """
    return mark.get("kept") or mark.get("out")


def is_as_written(document: Document) -> bool:
    """Return False if the document's content no longer has the digest in its mark."""
    digest = digest_in(document[FIELD]) if tag_of(document) else None
    return not digest or digest == content_digest(document)


def combined(*parts: Any) -> str:
    """Return one revision that differs whenever any of the parts does."""
    return "#" + hashlib.blake2b(to_bson({"": parts}), digest_size=12).hexdigest()


def combined_read(reads: Sequence[str], combine: Callable[[list[str]], str]) -> str:
    """Return the `read` of an item of several documents. `combine` joins their content digests."""
    parts = [read.partition(IDS) for read in reads]
    content = combine([content for content, _, _ in parts])
    ids = "".join([ids for _, _, ids in parts])
    if not ids:
        return content
    return content + IDS + digest_of_elements(ids.encode())


def same_revision(expected: Revision, stored: Any) -> bool:
    """Return whether a stored `rev` or `read` says the same as the present one.

    Dates are compared as instants, since some stores hand one back in another form.
    """
    if expected == stored:
        return True
    if stored is None:
        return False
    if isinstance(expected, str):
        return older_marks.is_read_without_ids(expected, stored)
    try:
        return expected == to_datetime(stored)
    except ValueError:
        return False


def can_stand_for(own: Document, new: Document) -> bool:
    """Return whether a document may keep its `own` mark, and have the `new` one stored beside it.

    Other builders and queries read only the document's own mark. So that must already be right in
    all that they use: the owner, the state, the digest of the result, and a flat map's source.
    """
    if "out" not in own or own["out"] != new.get("out") or "intent" in own:
        return False
    if "source" in new and order_key(own.get("source")) != order_key(new["source"]):
        return False
    return are_results_of_one_builder(own.get("tag"), new["tag"])


@lru_cache(maxsize=4096)
def are_results_of_one_builder(own_tag: str | None, new_tag: str) -> bool:
    """Return whether both tags are those of good results of one builder, in today's format."""
    if not own_tag or not own_tag.startswith(f"{FORMAT}:"):
        return False
    own = parse_tag(own_tag)
    new = parse_tag(new_tag)
    return own.owner == new.owner and own.state is State.OK and new.state is State.OK


def same_input(old: Document, new: Document) -> bool:
    """Return whether two marks differ at most in the code and the run that they name."""
    return old | {"tag": new["tag"], "version": new["version"]} == new


def new_mark(tag: Tag, version: Any) -> Document:
    """Return the fields that all the marks of one run have in common."""
    return {"tag": str(tag), "version": tag.fingerprint if version is None else version}
