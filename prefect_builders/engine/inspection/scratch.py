"""A copy of a template that writes to a temporary store, in place of its target.

`audit.py` builds items with such a copy, to compare them with those in the real target.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from prefect_builders.engine.definition import TemplateDefinition, require_template
from prefect_builders.engine.door import describe
from prefect_builders.engine.encrypted_fields import refuse_if_decrypting
from prefect_builders.incremental.fingerprint.parameters import clone
from prefect_builders.stores import SQLiteStore, Store, as_store, is_store
from prefect_builders.stores.documents.codec_options import with_standard_uuids
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document


class ScratchStore(SQLiteStore):
    """A temporary store that takes and refuses the same documents as the `real` one."""

    def __init__(self, path: Path, real: Store) -> None:
        settings = ("key", "last_updated_field", "last_updated_type", "validator")
        super().__init__(path, "target", **{name: getattr(real, name) for name in settings})
        self.max_document_bytes = real.max_document_bytes
        self.takes_bare_results = real.takes_bare_results
        self._codec = with_standard_uuids(real.codec)

    @property
    def codec(self) -> Codec:
        return CODEC if self._codec == CODEC else self._codec


@contextmanager
def with_scratch_target(template: TemplateDefinition) -> Iterator[TemplateDefinition]:
    """Give a copy of the template whose target is a temporary store, which goes with the block.

    The copy lacks the user's methods whose job is to write, since they can reach anything. So they
    are not called even by the user's other methods.
    """
    if "update_targets" in template.overrides:  # That may be where it encrypts.
        remedy = "Encrypt in the function, and leave out update_targets."
        refuse_if_decrypting(template, "the temporary file for its results", remedy)
    with (
        tempfile.TemporaryDirectory(prefix="prefect-builders-") as folder,
        closing(ScratchStore(Path(folder, "scratch.db"), template.target)) as scratch,
    ):
        stand_ins: dict[str, object] = {"ensure_indexes": _do_nothing}
        if "finalize" in template.overrides:
            stand_ins["finalize"] = _do_nothing
        if "update_targets" in template.overrides:
            stand_ins["update_targets"] = partial(_store_as_given, scratch)
        yield replacing(template, template.target, scratch, stand_ins)


def replacing(
    template: TemplateDefinition,
    old: Store,
    new: Store,
    methods: Mapping[str, object] | None = None,
) -> TemplateDefinition:
    """Copy a template, with one store for another in every attribute, and with other `methods`."""

    def is_old(value: object) -> bool:
        return is_store(value) and as_store(value) is old

    copy = clone(template.builder)
    for name, value in vars(template.builder).items():
        if is_old(value):
            vars(copy)[name] = new
        elif type(value) is list and any(map(is_old, value)):
            vars(copy)[name] = [new if is_old(each) else each for each in value]
    vars(copy).update(methods or {})
    return require_template(describe(copy))


def _do_nothing() -> None:
    pass


def _store_as_given(scratch: Store, results: list[Document]) -> None:
    """Store results unchecked, as the user's own method may be what makes them fit the target."""
    rows = [
        Encoded(get_path(result, scratch.key), to_bson(result, repr, scratch.codec))
        for result in results
    ]
    scratch.put(rows)
