"""Finding the items whose sources are gone, though the builders upstream have yet to notice.

A document that is deleted at the head of a chain stays in each target until its builder has run. A
swap must treat the items at the end of the chain as the orphans that they are about to be.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.options import Options
from prefect_builders.engine.stages import templates_of
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.pages import pages
from prefect_builders.releases.survey import Member
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import order_key


def present_lineage(definition: TemplateDefinition) -> Lineage | None:
    """Return a builder's lineage as of now, or None if one of its sources does not exist."""
    lineage = definition.new_lineage()
    lineage.set_time(present.now())
    for source in lineage.sources:
        source.store.connect_without_creating()
    return lineage if all(source.store.exists() for source in lineage.sources) else None


def records_in(target: Store) -> list[manifest.Manifest]:
    """Return the manifest records of a target's builders."""
    with closing(target.sibling(manifest.SUFFIX, manifest.KEY)) as store:
        return manifest.read_manifests(store)


class Departures:
    """What the next runs of these builders would take from their live targets. Nothing is built."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._writers: dict[str, list[TemplateDefinition]] = {}
        self._leaving: dict[str, set[Any]] = {}

    def stranded(self, lineage: Lineage) -> set[Any]:
        """Return the `order_key` of each item all of whose source documents are about to go."""
        leaving = [self._leaving_from(source.store) for source in lineage.sources]
        if not any(leaving):
            return set()
        stranded = set()
        for key, _, hint in lineage.expected_keys():
            source_keys = lineage.source_keys(key, hint)
            if all(any(order_key(each) in some for some in leaving) for each in source_keys):
                pairs = zip(lineage.sources, leaving, strict=True)
                if all(source.present(source_keys) <= some for source, some in pairs):
                    stranded.add(order_key(key))
        return stranded

    def _leaving_from(self, store: Store) -> set[Any]:
        """Return the `order_key` of each document that will stop counting downstream."""
        if store.identity not in self._leaving:
            leaving = self._leaving[store.identity] = set()
            for definition in self._writers_of(store):
                if not definition.archive:
                    leaving.update(map(order_key, self._documents_of_orphans(definition)))
        return self._leaving[store.identity]

    def _writers_of(self, store: Store) -> list[TemplateDefinition]:
        """Return the templates that write a store. A map-reduce's pairs are known once it is."""
        for member in self._members:
            if member.target.identity == store.identity:
                for template, _ in templates_of(member.definition, Options()):
                    self._writers.setdefault(template.target.identity, []).append(template)
        return self._writers.get(store.identity, [])

    def _documents_of_orphans(self, definition: TemplateDefinition) -> Iterator[Any]:
        owner = _live_owner(definition)
        lineage = present_lineage(definition) if owner else None
        if lineage is None:
            return
        with closing(definition.new_target()) as target:
            target.owner = owner
            for keys in pages(self._orphans(lineage, target)):
                for _, document in target.documents(keys, [target.store.key, marks.TAG]):
                    if marks.owner_of(document) == owner:
                        yield target.key_of(document)

    def _orphans(self, lineage: Lineage, target: Target) -> Iterator[Any]:
        stranded = self.stranded(lineage)
        for built, expected in side_by_side(target.built(), lineage.expected_keys()):
            if built and (not expected or order_key(built[0]) in stranded):
                yield built[0]


def _live_owner(definition: TemplateDefinition) -> str:
    """Return a builder's id, if the live target was built with the same sources and queries."""
    identity = definition.identify()
    for record in records_in(definition.target):
        if (record.name, record.scope_digest) == (identity.name, identity.scope_digest):
            return record.owner
    return ""
