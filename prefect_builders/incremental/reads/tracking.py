"""A template's whole fingerprint: its code and values, and the stores that the code reads.

The `fingerprint` package digests code and values. This module adds a digest of each store that the
code reads by itself, such as a table of rates in a global, so that a change there rebuilds
everything. It also makes the `Permit` against which the guard checks reads during the run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.homes import homes_of
from prefect_builders.incremental.fingerprint.origins import folders_of
from prefect_builders.incremental.fingerprint.parts import LENGTH, Fingerprint, fingerprint_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.process_state import COMPUTED_IMPORTS
from prefect_builders.incremental.fingerprint.walk import Walk, walk_of
from prefect_builders.incremental.lookups.lookup import lookups_of
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.reads.active_guard import Permit, code_name
from prefect_builders.incremental.reads.clock import refuse_undeclared_clock
from prefect_builders.incremental.reads.file_log import FileGeneration
from prefect_builders.incremental.reads.helper_versions import HELPER_PART, helper_versions
from prefect_builders.incremental.reads.kept_values import (
    cache_ids,
    drop_outdated_files,
    forget_or_refuse,
)
from prefect_builders.incremental.reads.uses import stores_exempt, stores_read
from prefect_builders.incremental.reads.versions import Version, has_changed, version_of
from prefect_builders.incremental.user_builder import UserBuilder, UserTemplate
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.adapters.enriched.store import whole_collection
from prefect_builders.stores.documents.codec_options import choices_in
from prefect_builders.stores.documents.values import Document

STORE_PART = manifest.STORE_PART
FILES_PART = "files that it reads"
EXPIRES_PART = "setting expires"
MIXED = "mixed"
"""Stands for the digest of a store when documents may come from two of its states."""
_seen = defaultdict[str, set[str]](set)
"""The digests that each store has had in this process's runs, by its identity."""


class Read(NamedTuple):
    """A store that the code reads. `name` is its name there, or empty if it has none."""

    name: str
    store: Store
    version: Version


@dataclass(frozen=True)
class TemplateFingerprint(Fingerprint):
    """A fingerprint whose `digest` also covers the stores and the files that the code reads.

    `code` is the digest without those.
    """

    code: str
    logic_digest: str = field(compare=False)
    """A digest by which a builder is recognised after it has been renamed.

    Unlike `code`, it covers the code that a `version` stands in for, where the stores lie that
    the builder looks into, and the queries of its look-ups.
    """
    reads: list[Read] = field(compare=False)
    permit: Permit = field(compare=False)
    files: FileGeneration | None = field(default=None, compare=False)
    """The state of the files that it reads. It is None until `Records` knows who the builder is."""

    @property
    def generation(self) -> str:
        """The name under which the files that the code reads are recorded."""
        return self.files.name if self.files else ""

    def with_files(self, files: FileGeneration) -> TemplateFingerprint:
        """Return this fingerprint with a generation of files added.

        The first generation has no name, and leaves the digest as it is.
        """
        if not files.name:
            return replace(self, files=files)
        digest = hashed([self.digest, files.name], LENGTH)
        parts = {**self.parts, FILES_PART: files.name}
        return replace(self, digest=digest, parts=parts, files=files)

    def reads_changed(self, recorded_parts: list[list[str]]) -> bool:
        """Say whether a store, a file or `expires` has changed since these parts were recorded.

        No result can be kept then, whatever the user knows of an edit to the code.
        """
        recorded = _by_name(recorded_parts)
        if any(recorded.get(name) != self.parts.get(name) for name in (FILES_PART, EXPIRES_PART)):
            return True
        return self._stores_changed(recorded_parts)

    def _stores_changed(self, recorded_parts: list[list[str]]) -> bool:
        recorded = _store_parts(_by_name(recorded_parts))
        present = _store_parts(self.parts)
        if any(present[name] != recorded[name] for name in present.keys() & recorded.keys()):
            return True
        # Under a new name in the code, a store is known only by its content.
        under_old_names = {recorded[name] for name in recorded.keys() - present.keys()}
        under_new_names = {present[name] for name in present.keys() - recorded.keys()}
        return bool(under_old_names) and not under_new_names <= under_old_names

    def parts_while_running(self, recorded_parts: list[list[str]]) -> list[list[str]]:
        """Return the parts to record before a run writes, since the run may not finish.

        Once documents may come from two states of a store, its digest is one that no state has.
        """
        present = _store_parts(self.parts)
        if self._stores_changed(recorded_parts):
            present = dict.fromkeys(present, MIXED)
        recorded = _by_name(recorded_parts)
        return [[name, digest] for name, digest in (recorded | present).items()]

    def versions_while_running(self) -> list[Document]:
        """Return the stores' versions to record before a run writes, each marked as in use."""
        return [asdict(replace(read.version, in_use=True)) for read in self.reads]

    def advice(self) -> Iterator[str]:
        """Yield hints on how to keep changed files, and the stores read, from rebuilding all."""
        if self.files and self.files.changed:
            yield (
                f"its code reads {self.files.changed_files}, where a change rebuilds everything. A "
                f"file that decides no result goes in untracked=[Path({self.files.changed[0]!r})]."
            )
        for name, store, _ in self.reads:
            advice = (
                f"its code reads {store.name}, so any change there rebuilds everything. "
                "A Lookup would rebuild only the items concerned."
            )
            if name:
                advice += f' If it decides no result, give untracked=["{name}"].'
            yield advice


def _by_name(recorded_parts: list[list[str]]) -> dict[str, str]:
    return {pair[0]: pair[1] for pair in recorded_parts}


def _store_parts(parts: Mapping[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in parts.items() if name.startswith(STORE_PART)}


def template_fingerprint(builder: UserTemplate, settings: Mapping[str, Any]) -> TemplateFingerprint:
    """Fingerprint a template's code and values, and the stores that its code reads.

    Call this before the builder's code runs, so that no read is older than the store's version.
    """
    walk = walk_of(builder, settings)
    code = fingerprint_of(walk)
    _refuse_unseen_modules(walk, code)
    refuse_undeclared_clock(walk)

    exempt = {as_store(store).identity for store in stores_exempt(walk)}
    reads = _reads_of(builder, walk, exempt)
    read_parts = _parts_for(reads, walk)
    digest = code.digest
    if reads:
        digest = hashed([code.digest, *read_parts.values()], LENGTH)
    identities = [read.store.identity for read in reads]
    store_digests = {
        read.store.identity: read.version.digest + read.version.disturbed for read in reads
    }
    helpers = helper_versions(walk, store_digests)
    helper_parts = {HELPER_PART + name: version.digest for name, version in helpers.items()}
    return TemplateFingerprint(
        digest,
        {**code.parts, **read_parts, **helper_parts},
        code.digest,
        _logic_digest(walk, identities),
        reads,
        replace(_permit(walk, (*identities, *exempt)), helpers=helpers),
    )


def _reads_of(builder: UserTemplate, walk: Walk, exempt: set[str]) -> list[Read]:
    """Return each store that the code reads and that is not exempt, with its present version."""
    named_stores = {}
    for name, given in _stores(walk):
        store = as_store(given)
        if store.identity not in exempt and not _is_among(store, builder.targets):
            named_stores[store.identity] = (name, store)
    if not named_stores:
        return []
    recorded = _recorded_versions(builder)
    reads = []
    for identity, (name, store) in named_stores.items():
        store.connect_without_creating()
        reads.append(Read(name, store, version_of(store, recorded.get(identity))))
    return reads


def _parts_for(reads: list[Read], walk: Walk) -> dict[str, str]:
    """Return the parts that these stores add to the fingerprint, one for each name in the code."""
    digests = defaultdict[str, list[str]](list)
    for name, store, version in reads:
        label = STORE_PART + (name or "read by the constructor")
        digests[label].append(version.digest + version.disturbed)
        if choices := choices_in(store.codec, store.name):
            digests[label].append(walk.read(Slot(None, "", choices)).digest)
    return {label: hashed(digests[label], LENGTH) for label in sorted(digests)}


def _logic_digest(walk: Walk, stores_read: list[str]) -> str:
    """Return the value of `TemplateFingerprint.logic_digest`."""
    lookups = lookups_of(walk.builder).values()
    looked_up = [as_store(lookup.store).identity for lookup in lookups]
    looked_up += [marks.content_digest(dict(each.query), ()) for each in lookups if each.query]
    entries = [(entry.digest, entry.links) for entry in walk.entries]
    return hashed([entries, looked_up, stores_read], LENGTH)


def _permit(walk: Walk, stores: tuple[str, ...]) -> Permit:
    """Return what the guard is to allow while the builder's code runs."""
    functions = [node for node in walk.nodes if isinstance(node, FunctionType)]
    home = next(filter(walk.origins.is_users, homes_of(walk.builder)), None)
    folders = [""]
    if home:
        folders = list(folders_of(home)) or folders
    return Permit(
        stores=stores,
        functions=tuple(code_name(function.__code__) for function in functions),
        folder=folders[0],
        project=folders[-1],
        caches=cache_ids(walk),
    )


def _refuse_unseen_modules(walk: Walk, code: Fingerprint) -> None:
    """Raise if the code imports a module by a computed name, and nothing is declared for it."""
    declared = any(part.startswith(("module ", "library ")) for part in code.parts)
    if walk.computes_import and not declared and not walk.has_version:
        raise ConfigurationError(
            f"{walk.name} imports a module whose name it computes, so an edit there would rebuild "
            'nothing. Name the module or its package, as in track=["acme.plugins"]. If it is a '
            f'library, or decides no result, give untracked=["{COMPUTED_IMPORTS}"].'
        )


def _stores(walk: Walk) -> Iterator[tuple[str, Any]]:
    """Yield each store that the code reads, with its name, which is empty in a constructor."""
    loaded = _constructor_reads(walk.builder).values()
    yield from (("", store) for store in loaded if not _is_among(store, walk.sources[:1]))
    yield from stores_read(walk)


def undeclared_stores(builder: UserBuilder) -> list[Any]:
    """Return the stores that the builder's code reads by itself. None of them is opened."""
    found = _stores(walk_of(builder))
    return [store for _, store in found if not _is_among(store, builder.targets)]


def _is_among(store: Any, stores: list[Any]) -> bool:
    identity = as_store(store).identity
    return any(whole_collection(as_store(each)).identity == identity for each in stores)


def _constructor_reads(builder: object) -> Any:
    """Return the stores that the user's constructor read, by their `id`.

    For one phase of a map-reduce, that is the constructor of the whole builder.
    """
    whole = vars(builder).get("whole", builder)
    return vars(whole).get("build_constructor_reads", {})


def _recorded_versions(builder: UserTemplate) -> dict[str, Version]:
    """Return the versions of stores that the target's builders have recorded, by identity.

    A store's version holds for every builder. Where several have one, this builder's own wins.
    """
    entries: list[Document] = []
    with (
        suppress(StoreConfigurationError),
        closing(as_store(builder.target).sibling(manifest.SUFFIX, manifest.KEY)) as store,
    ):
        records = sorted(manifest.read_manifests(store), key=lambda r: r.name == builder.name)
        entries = [entry for record in records for entry in record.reads]
    return {entry["store"]: Version(**entry) for entry in entries}


def drop_outdated_copies(builder: UserTemplate, fingerprint: TemplateFingerprint) -> None:
    """Before a run, see that the builder holds nothing from an earlier state of its inputs."""
    drop_outdated_files(builder)
    loaded = _constructor_reads(builder)
    in_constructor = {as_store(store).identity for store in loaded.values()}
    for _, store, version in fingerprint.reads:
        _seen[version.store].add(version.digest)
        if version.store not in in_constructor:
            continue
        if loaded.versions.setdefault(version.store, version.digest) != version.digest:
            raise ConfigurationError(
                f"{store.name} has changed since the constructor of {builder.name} read it. Make "
                "the builder again, read the store in connect(), or declare a Lookup."
            )
    changed = [read.store for read in fingerprint.reads if len(_seen[read.version.store]) > 1]
    if changed:
        forget_or_refuse(builder, changed[0].name)


def versions_after(
    builder: UserTemplate, fingerprint: TemplateFingerprint, run: str
) -> list[Document]:
    """Return the versions for the manifest to record. `run` is empty if it processed nothing."""
    if not fingerprint.reads:
        return []
    recorded = _recorded_versions(builder)
    versions = []
    for _, store, version in fingerprint.reads:
        # A run that overlapped this one may have been disturbed since this one was planned.
        version = replace(version, disturbed=recorded.get(version.store, version).disturbed)
        if run and has_changed(store, version):
            message = "%s changed while %s was reading it, so the next run rebuilds everything."
            builder.logger.warning(message, store.name, builder.name)
            _seen[version.store].add(run)
            version = replace(version, disturbed=run)
        versions.append(asdict(version))
    return versions
