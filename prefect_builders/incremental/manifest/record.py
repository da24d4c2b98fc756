"""The manifest: one record for each builder, in a store beside its target.

It holds facts that the documents' marks cannot. If it is lost, the marks still say enough to go
on safely: an owner is a digest of the builder's first name, and one of its first scope.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from typing import NamedTuple

from prefect_builders.errors import StoreConfigurationError, Superseded
from prefect_builders.incremental.fingerprint import Fingerprint
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.manifest.identity import DIGEST_LENGTH, Identity, without_phase
from prefect_builders.incremental.manifest.release_note import BarredVersion, ReleaseNote
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 2
SUFFIX = "_manifest"
KEY = "owner"
SAVE = "save"
"""The field that gets a new random value whenever a record is saved."""
MAX_QUERY_BYTES = 2**20
STORE_PART = "store "
_STORED_LOGIC_DIGEST = "likeness"
"""The name under which `Manifest.logic_digest` is stored."""


@dataclass(frozen=True)
class Sharing:
    """Why a builder may share its target with others.

    Attributes
    ----------
    declared : bool, optional
        Its `shares_target`. None if it last ran with a release that had no such setting, or is
        known from its tags alone.
    inherited : bool
        Whether it shared the target before that had to be declared.
    listed_with : list of str
        The names of the target's other builders in the last file or pipeline that ran it.
    """

    declared: bool | None = None
    inherited: bool = False
    listed_with: list[str] = field(default_factory=list)

    @property
    def predates_declarations(self) -> bool:
        return self.declared is None or self.inherited


class BuilderVersion(NamedTuple):
    """Identifies the code, the sources and the queries with which a builder has run.

    The fields are the `Manifest`'s. `edits` counts the changes, so
    a version never comes back, even if an edit is undone.
    """

    fingerprint: str
    scope_digest: str
    logic_digest: str
    edits: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A builder as its last run left it.

    Attributes
    ----------
    owner : str
        Its id in the tags of its documents, which never changes.
    name, named, part_of, phase, pairs
        As in `Identity`. `name` is empty if the builder is known from its tags alone.
    sharing : Sharing
        Why it may share the target.
    sources, target : str
        The identities of its stores.
    queries : bytes
        The query on each source, as BSON. Empty if they are very large.
    query_moves : bool
        Whether a query is a function of the time. `queries` then has its `declared_query`.
    keys : list of str
        The key fields of the sources and of the target, and how items relate to documents.
    compared_with : list of str
        The sources that every document has been compared with. Dates from any others prove
        nothing, so the next plan goes by content.
    fingerprint : str
        Its fingerprint's `code`. For a builder known from its tags alone, the digest in the tags.
    logic_digest : str
        A digest of its code and look-ups, by which it is recognised under another name.
    edits : int
        How often a run has had other code, sources or queries than the one before it.
    parts
        As in `Fingerprint`, of the last run that left nothing stale. The parts that stand for
        stores are recorded as a run begins.
    values : list
        The name and the value of each of those parts that is a number or a flag, for messages.
    reads : list of dict
        A `Version` of each store that its code reads by itself.
    checkpoint : dict
        A `Checkpoint`, with its position in each change feed. Empty if it has none.
    sizes : list of dict
        The `InputSize` and the `role` of each input that items can outlive.
    writer, writing : str, bool
        The last run that began or ended its writes to the target, and whether it began them.
    last_run : dict
        `run`, `at`, `ok`, `seconds` and the counts of the last run that came to its end.
    last_built : datetime, optional
        The end of the last run that built or removed something.
    last_right : datetime, optional
        The start of the last run that succeeded and left nothing stale.
    took_keys : datetime, optional
        When a run last planned to replace documents of another builder.
    release : ReleaseNote
        What releases have to tell its runs.
    """

    owner: str
    name_digest: str
    scope_digest: str
    name: str = ""
    named: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    part_of: str = ""
    phase: str = ""
    pairs: str = ""
    sources: list[str] = field(default_factory=list)
    target: str = ""
    queries: bytes = b""
    query_moves: bool = False
    keys: list[str] = field(default_factory=list)
    compared_with: list[str] = field(default_factory=list)
    fingerprint: str = ""
    logic_digest: str = ""
    edits: int = 0
    parts: list[list[str]] = field(default_factory=list)
    values: list[list[str]] = field(default_factory=list)
    reads: list[Document] = field(default_factory=list)
    checkpoint: Document = field(default_factory=dict)
    sizes: list[Document] = field(default_factory=list)
    writer: str = ""
    writing: bool = False
    last_run: Document = field(default_factory=dict)
    last_built: datetime | None = None
    last_right: datetime | None = None
    took_keys: datetime | None = None
    release: ReleaseNote = field(default_factory=ReleaseNote)

    @classmethod
    def from_tags(cls, owner: str, fingerprint: str = "") -> Manifest:
        """Return a record for a builder that has documents in the target, but no stored record."""
        name = owner[:DIGEST_LENGTH]
        scope = owner[DIGEST_LENGTH : 2 * DIGEST_LENGTH]
        return cls(owner=owner, name_digest=name, scope_digest=scope, fingerprint=fingerprint)

    @property
    def given_name(self) -> str:
        return without_phase(self.name, self.phase)

    @property
    def label(self) -> str:
        """What to call the builder in a message."""
        return repr(self.given_name) if self.name else "a builder whose name was not recorded"

    @property
    def version(self) -> BuilderVersion:
        return BuilderVersion(self.fingerprint, self.scope_digest, self.logic_digest, self.edits)

    def has_other_version(self, own: Collection[BuilderVersion | None]) -> bool:
        """Return whether the record has none of the versions that a run knows as its own."""
        return self.version not in own

    def has_version(self, barred: BarredVersion) -> bool:
        """Return whether the record describes this barred version of its builder."""
        return barred.matches(self.fingerprint, self.logic_digest, self.scope_digest)

    def is_called(self, builder: Identity) -> bool:
        """Return whether the record has the builder's name, or that of another of its stages."""
        return self.name_digest == builder.name_digest or self.given_name == builder.given_name

    def describes(self, builder: Identity) -> bool:
        """Return whether the record has the builder's name, sources and queries."""
        return (self.name_digest, self.scope_digest) == (builder.name_digest, builder.scope_digest)

    def describing(self, identity: Identity, target: str, keys: list[str], code: str) -> Manifest:
        """Return the record with the builder's present name, stores, query and fingerprint."""
        queries = to_bson({"": identity.queries})
        edited = (self.fingerprint, self.scope_digest) != (code, identity.scope_digest)
        return replace(
            self,
            edits=self.edits + 1 if edited and self.name else self.edits,
            name=identity.name,
            named=identity.named,
            name_digest=identity.name_digest,
            scope_digest=identity.scope_digest,
            part_of=identity.part_of,
            phase=identity.phase,
            pairs=identity.pairs,
            sources=identity.sources,
            target=target,
            queries=queries if len(queries) <= MAX_QUERY_BYTES else b"",
            keys=keys,
            fingerprint=code,
        )

    def changed_parts(self, fingerprint: Fingerprint) -> list[str]:
        """Return the names of the fingerprint's parts that differ from the recorded ones.

        The list is empty until a run has got as far as to record the parts of the code.
        """
        was = {name: digest for name, digest in self.parts}  # noqa: C416 - the pairs are lists
        now = fingerprint.parts
        if all(name.startswith(STORE_PART) for name in was):
            return []
        return [name for name in {**was, **now} if was.get(name) != now.get(name)]

    def up_to_date_with(self, fingerprint: Fingerprint) -> Manifest:
        """Return the record after a run that compared every document, and left none stale."""
        parts = [list(pair) for pair in fingerprint.parts.items()]
        return replace(self, compared_with=self.sources, parts=parts)

    def recorded_queries(self) -> list[Document | None] | None:
        """Return the query on each source, or None if the record does not have them."""
        return from_bson(self.queries)[""] if self.queries else None


def new_owner(identity: Identity, taken: set[str]) -> str:
    """Return an id for a builder that is new to a target. `taken` has the ids in use there."""
    owner = identity.name_digest + identity.scope_digest
    if not taken:
        return owner
    number = len(taken)
    while f"{owner}{number}" in taken:
        number += 1
    return f"{owner}{number}"


def is_first_owner(owner: str) -> bool:
    """Return whether the builder had the target to itself when it first ran."""
    return len(owner) == 2 * DIGEST_LENGTH


def read_manifests(store: Store) -> list[Manifest]:
    """Return the records of all the target's builders."""
    entries = store.query({"checks": {"$exists": False}})  # the others are in `check_results`
    return [_from_stored(entry) for entry in entries]


def _from_stored(entry: Document) -> Manifest:
    """Return a stored record of any format. A field that it lacks takes its default."""
    checked(entry, "the manifest", FORMAT)
    values = {each.name: entry[each.name] for each in fields(Manifest) if each.name in entry}
    values["sharing"] = Sharing(**entry.get("sharing", {}))
    values["release"] = ReleaseNote.from_stored(entry.get("release", {}))
    values["logic_digest"] = entry.get(_STORED_LOGIC_DIGEST, "")
    return Manifest(**values)


def stored_manifest(store: Store, owner: str) -> tuple[Manifest | None, Document | None]:
    """Return one builder's record, and the condition under which `save_manifest` replaces it."""
    entry = store.query_one({KEY: owner})
    if entry is None:
        return None, None
    return _from_stored(entry), {SAVE: entry.get(SAVE)}


def save_manifest(store: Store, manifest: Manifest, condition: Document | None) -> bool:
    """Store the record, unless another run has saved it since `stored_manifest` read it."""
    entry = {"format": FORMAT, SAVE: secrets.token_hex(8), **vars(manifest)}
    entry |= {"sharing": asdict(manifest.sharing), "release": asdict(manifest.release)}
    entry[_STORED_LOGIC_DIGEST] = entry.pop("logic_digest")
    try:
        return store.replace_if(entry, condition)
    except StoreConfigurationError:
        if condition is not None:
            raise
    store.update([entry])  # the first record, by a login that may not make a unique index
    return True


def refuse_other_version(latest: Manifest, own: Collection[BuilderVersion | None]) -> None:
    """Raise `Superseded` if the stored record `has_other_version`, and `HeldBack` in a swap."""
    latest.release.refuse_during_swap(latest.given_name)
    if latest.has_other_version(own):
        raise Superseded(
            f"a later run has built {latest.given_name} with other code, parameters or query, so "
            "this one stops, or it would undo that work. Start the present version again."
        )
