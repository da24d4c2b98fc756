"""What a builder does with its orphans, and the store beside the target that they move to.

`<target>._removed` has the last version of each removed document, under the target's own key.
The document is whole, and its mark says since when it is an orphan.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document

SUFFIX = "_removed"
REMEDY = "Give delete_orphans=True to delete them, or delete_orphans=False to mark them in place."


class OrphanPolicy(Enum):
    """What becomes of a document whose source is gone, or has left the builder's query."""

    MOVE = auto()
    DELETE = auto()
    MARK = auto()
    ARCHIVE = auto()

    @classmethod
    def of(cls, archive: bool, delete_orphans: bool | None) -> OrphanPolicy:
        if archive:
            return cls.ARCHIVE
        if delete_orphans is None:
            return cls.MOVE
        return cls.DELETE if delete_orphans else cls.MARK

    @property
    def removes(self) -> bool:
        """Whether orphans leave the target."""
        return self in (OrphanPolicy.MOVE, OrphanPolicy.DELETE)


def no_place_for_orphans(target: Target) -> ConfigurationError:
    """Return the refusal for a target beside which nothing can be stored."""
    return ConfigurationError(
        f"{target.name} has orphans, and they cannot be moved to a collection beside it. {REMEDY}"
    )


def move_out(target: Target, keys: Sequence[Any]) -> None:
    """Move the documents of these items to `<target>._removed`.

    They are copied first and deleted afterwards, so a kill in between loses nothing.
    """
    if keys:
        copy_out(target, keys)
        target.delete(keys)


def copy_out(target: Target, keys: Sequence[Any]) -> None:
    """Copy the documents of these items to `<target>._removed`."""
    with closing(target.store.sibling(SUFFIX, target.store.key)) as removed:
        try:
            _copy(target, keys, removed)
        except InvalidDocument as error:
            message = f"an orphan of {target.name} cannot be moved to {removed.name}: {error}."
            raise ConfigurationError(f"{message} {REMEDY}") from None


def _copy(target: Target, keys: Sequence[Any], removed: Store) -> None:
    removed.prepare([removed.key])
    rows: list[Encoded] = []
    size = 0
    for _, document in target.documents(keys):
        if marks.is_placeholder(document):
            continue
        rows.append(removed.encode(_dated(document)))
        size += len(rows[-1].data)
        if size >= limits.BATCH_BYTES:
            _replace(removed, rows)
            rows = []
            size = 0
    _replace(removed, rows)


def _dated(document: Document) -> Document:
    mark = dict(document.get(marks.FIELD, {}))
    mark.setdefault("orphaned", datetime.now(UTC))
    return document | {marks.FIELD: mark}


def _replace(removed: Store, rows: list[Encoded]) -> None:
    """Store the rows. An earlier version has another `_id`, so it has to be deleted first."""
    removed.delete([row.key for row in rows])
    removed.put(rows, new=True)
