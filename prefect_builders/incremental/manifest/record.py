"""The manifest: one record for each builder, in a store beside its target.

It holds facts that the documents' marks cannot. If it is lost, the marks still say enough to go
on safely: an owner is a digest of the builder's first name, and one of its first scope.
"""

from __future__ import annotations

import secrets
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime

from prefect_builders.errors import StoreConfigurationError, Superseded
from prefect_builders.incremental.fingerprint import Fingerprint
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.manifest.identity import DIGEST_LENGTH, Identity, without_phase
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 2
SUFFIX, KEY = "_manifest", "owner"
SAVE = "save"
"""The field that gets a new random value whenever a record is saved."""
MAX_QUERY_BYTES = 2**20
STORE_PART = "store "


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
    fingerprint, likeness : str
        Its fingerprint's `code` and `likeness`. From tags alone, it has only the digest in those.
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
    likeness: str = ""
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

    @classmethod
    def from_tags(cls, owner: str, fingerprint: str = "") -> Manifest:
        name, scope = owner[:DIGEST_LENGTH], owner[DIGEST_LENGTH : 2 * DIGEST_LENGTH]
        return cls(owner=owner, name_digest=name, scope_digest=scope, fingerprint=fingerprint)

    @property
    def given_name(self) -> str:
        return without_phase(self.name, self.phase)

    @property
    def label(self) -> str:
        """What to call the builder in a message."""
        return repr(self.given_name) if self.name else "a builder whose name was not recorded"

    @property
    def version(self) -> tuple[str, str, int]:
        """It differs once a run has had other code, sources or queries, even if that is undone."""
        return self.fingerprint, self.scope_digest, self.edits

    def is_called(self, builder: Identity) -> bool:
        """Return whether the record has the builder's name, or that of another of its stages."""
        return self.name_digest == builder.name_digest or self.given_name == builder.given_name

    def describes(self, builder: Identity) -> bool:
        """Return whether the record has the builder's name, sources and queries."""
        return (self.name_digest, self.scope_digest) == (builder.name_digest, builder.scope_digest)

    def describing(self, identity: Identity, target: str, keys: list[str], code: str) -> Manifest:
        """The record with the builder's present name, stores, query and fingerprint."""
        queries = to_bson({"": identity.queries})
        edited = (self.fingerprint, self.scope_digest) != (code, identity.scope_digest)
        return replace(
            self,
            edits=self.edits + (edited and bool(self.name)),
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
        """The names of those that differ. None do until a run has recorded those of the code."""
        was, now = {pair[0]: pair[1] for pair in self.parts}, fingerprint.parts
        if all(name.startswith(STORE_PART) for name in was):
            return []
        return [name for name in {**was, **now} if was.get(name) != now.get(name)]

    def up_to_date_with(self, fingerprint: Fingerprint) -> Manifest:
        """The record after a run that compared every document, and left none stale."""
        parts = [list(pair) for pair in fingerprint.parts.items()]
        return replace(self, compared_with=self.sources, parts=parts)

    def recorded_queries(self) -> list[Document | None] | None:
        return from_bson(self.queries)[""] if self.queries else None


def new_owner(identity: Identity, taken: set[str]) -> str:
    """An id for a builder that is new to a target, where these ids are in use."""
    owner, number = identity.name_digest + identity.scope_digest, len(taken)
    while number and f"{owner}{number}" in taken:
        number += 1
    return f"{owner}{number or ''}"


def is_first_owner(owner: str) -> bool:
    """Whether the builder had the target to itself when it first ran."""
    return len(owner) == 2 * DIGEST_LENGTH


def read_manifests(store: Store) -> list[Manifest]:
    entries = store.query({"checks": {"$exists": False}})  # the others are in `verdicts`
    return [_as_manifest(checked(entry, "the manifest", FORMAT)) for entry in entries]


def _as_manifest(entry: Document) -> Manifest:
    values = {each.name: entry[each.name] for each in fields(Manifest) if each.name in entry}
    values["sharing"] = Sharing(**entry.get("sharing", {}))
    return Manifest(**values)


def stored_manifest(store: Store, owner: str) -> tuple[Manifest | None, Document | None]:
    """Return one builder's record, and the condition under which `save_manifest` replaces it."""
    entry = store.query_one({KEY: owner})
    if entry is None:
        return None, None
    return _as_manifest(checked(entry, "the manifest", FORMAT)), {SAVE: entry.get(SAVE)}


def save_manifest(store: Store, manifest: Manifest, condition: Document | None) -> bool:
    """Store the record, unless another run has saved it since `stored_manifest` read it."""
    entry = {"format": FORMAT, SAVE: secrets.token_hex(8), **asdict(manifest)}
    try:
        return store.replace_if(entry, condition)
    except StoreConfigurationError:
        if condition is not None:
            raise
    store.update([entry])  # the first record, by a login that may not make a unique index
    return True


def superseded(latest: Manifest) -> Superseded:
    """The error for a run that finds the record of another version of its builder."""
    return Superseded(
        f"a later run has built {latest.given_name} with other code, parameters or query, so this "
        "one stops. Run the present version again."
    )
