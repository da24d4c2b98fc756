"""The last step of an item's route: its documents are given their mark, and encoded."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.shapes.shape import Documents
from prefect_builders.engine.template.messages import ItemFailure, ItemResult, TemplateSpec
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import digest_of
from prefect_builders.incremental.planner.findings import WorkFlag
from prefect_builders.incremental.target.keyed import Output, Target
from prefect_builders.skip import SKIP, Skip
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.values import Document

# These are tested for every item, and an enum's own `&` is slow.
_NEW = WorkFlag.NEW.value
_DAMAGED = WorkFlag.DAMAGED.value


class Encoder:
    """Makes the `ItemResult`s of one chunk.

    Documents are encoded at once, since the function may go on to alter what it has returned.
    """

    def __init__(self, definition: TemplateDefinition, target: Target, spec: TemplateSpec) -> None:
        self._target = target
        self._work = spec.work
        self._mark = marks.new_mark(spec.tag, definition.version)
        self._is_written_by_builder = "update_targets" in definition.overrides
        self._is_idempotent = definition.idempotent
        self._has_lasting_records = spec.lasting_records

    def built(
        self,
        position: int,
        stamp: Document,
        documents: Documents | Skip | None,
        seconds: float = 0.0,
    ) -> ItemResult:
        """Return the result of an item that has these documents. Raises `InvalidDocument`."""
        key, flags, _ = self._work[position]
        target = self._target
        mark = self._mark | stamp
        marked: Sequence[Document] = ()
        if self._is_written_by_builder:
            marked = target.documents_for(key, documents, mark)
            rows = list(map(self._for_builder, marked))
        else:
            rows = target.rows_for(key, documents, mark)
        output = Output(key, rows, flags & _NEW != 0, flags & _DAMAGED != 0, marked)
        if not rows:
            # A login that may use only the target has no place to record a skipped item.
            is_skipped = documents is SKIP and self._has_lasting_records
            if placeholder := target.placeholder(key, mark, is_skipped):
                rows.append(placeholder)
                output.placeholder = True
        return ItemResult(position, stamp, output, None, seconds)

    def failed(
        self, position: int, stamp: Document, failure: ItemFailure, seconds: float = 0.0
    ) -> ItemResult:
        """Return the result of an item that has failed."""
        key, _, _ = self._work[position]
        output = Output(key, (), new=False, repairs=False)
        # The copy is a plain dict, without the answers of look-ups, which may be large.
        return ItemResult(position, dict(stamp), output, failure, seconds)

    def _for_builder(self, document: Document) -> Encoded:
        """Mark a document that the builder's own `update_targets` is to write.

        The document need not be storable yet, and that method may write other content. So `out` is
        not set, and `restore_marks` checks the digest later. `given` lets `verify` recognise the
        result without calling `update_targets`.
        """
        mark = document[marks.FIELD]
        data = b""
        with suppress(InvalidDocument):
            data = to_bson(document, codec=self._target.store.codec)
        with suppress(InvalidDocument):
            mark["given"] = marks.content_digest(document)
        if self._is_idempotent:  # Otherwise a repair would do harm.
            mark["kept"] = digest_of(data) if data else "unknown"
        return Encoded(self._target.key_of(document), data)
