"""The checks that a worker makes before it writes each batch, as much can change during a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager

from prefect_builders import limits
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.fence import fenced
from prefect_builders.incremental.manifest.release_note import no_longer_staged
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.stores import Store
from prefect_builders.stores.generations import LIVE


class WriteGuard:
    """Stops a chunk whose run a newer one has replaced, or whose input has been emptied.

    `beside` is the store that the builder's records lie beside.
    """

    def __init__(
        self, definition: TemplateDefinition, lineage: Lineage, spec: TemplateSpec, beside: Store
    ) -> None:
        self._max_delete = definition.max_delete
        self._name = definition.name
        self._spec = spec
        self._beside = beside
        self._manifests = beside.sibling(manifest.SUFFIX, manifest.KEY)
        self._inputs = lineage.followed() if spec.input_sizes else []
        self._items_since_count = Counter[str]()

    @contextmanager
    def allowing(self, items: int) -> Iterator[None]:
        """Surround the writing of so many items' results. Raise if they must not be written."""
        with fenced(self._beside, self._checked_record):
            for followed in self._inputs:
                if followed.role in self._spec.input_sizes:
                    self._check_size(followed, items)
            yield

    def _checked_record(self) -> manifest.Manifest | None:
        return _checked_record(self._spec, self._manifests, self._name)

    def _check_size(self, followed: Followed, items: int) -> None:
        """Raise if an input has shrunk too much.

        A store that knows its size is asked before every batch. Any other is counted only when
        that is cheap beside the work, or when it is empty.
        """
        planned, fewest = self._spec.input_sizes[followed.role]
        self._items_since_count[followed.role] += items
        stated = input_sizes.stated_size(followed)
        if stated is None:
            affordable = self._items_since_count[followed.role] * limits.COUNTED_PER_CHANGE
            needs_count = affordable >= planned or input_sizes.is_empty(followed)
        else:
            needs_count = stated < fewest
        if not needs_count:
            return
        self._items_since_count[followed.role] = 0
        documents = input_sizes.count_documents(followed)
        if documents < fewest:
            share = self._max_delete
            raise ConfigurationError(input_sizes.refusal(followed, planned, documents, share))


def check_version(spec: TemplateSpec, state: Store) -> None:
    """Raise if a newer run or a release has replaced this chunk's run, as a sink's state shows."""
    with closing(state.sibling(manifest.SUFFIX, manifest.KEY)) as manifests:
        _checked_record(spec, manifests, state.name)


def _checked_record(spec: TemplateSpec, manifests: Store, name: str) -> manifest.Manifest | None:
    """Return the builder's stored record. Raise if the chunk's version may no longer write."""
    if not spec.version:
        return None
    latest, _ = manifest.stored_manifest(manifests, spec.tag.owner)
    if latest:
        manifest.refuse_other_version(latest, [spec.version])
    elif manifests.generation != LIVE:
        raise no_longer_staged(name)
    return latest
