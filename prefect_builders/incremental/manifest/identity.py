"""What a builder says of itself, from which its documents in a target are recognised.

An `Identity` is the builder's name and its *scope*: the sources, with the query on each.
`ownership.py` compares the identity with the records in the target's manifest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.moving_query import declared_query
from prefect_builders.stores.documents.values import Document

DIGEST_LENGTH = 8

Scope = list[tuple[str, Document | None]]
"""The identity of each source, with the query on it."""


@dataclass(frozen=True)
class Identity:
    """A builder's name, and what it reads.

    Attributes
    ----------
    named : bool
        Whether the user chose the name. Otherwise it is the class's or the function's, which a
        second builder may have too.
    lineage : callable, optional
        Gives the keys that the builder makes now.
    shares_target : bool
        Whether it says that other builders may write its target.
    in_a_list : bool
        Whether it comes from a file or a pipeline, which lists the builders that go with it.
    part_of : str
        For a later stage of a builder: the owner of the first stage, which settles who this one is.
    phase : str
        For a stage of a builder: the last word of `name`, which the user did not give it.
    pairs : str
        For a map-reduce: the suffix of the store that holds its pairs.
    """

    name: str
    named: bool
    scope: Scope
    lineage: Callable[[], Lineage] | None = field(default=None, compare=False)
    shares_target: bool = False
    in_a_list: bool = field(default=False, compare=False)
    part_of: str = ""
    phase: str = ""
    pairs: str = ""

    @property
    def given_name(self) -> str:
        """The name that the user knows the builder by, without the word for its stage."""
        return without_phase(self.name, self.phase)

    @property
    def name_digest(self) -> str:
        return digest(self.name, DIGEST_LENGTH)

    @property
    def scope_digest(self) -> str:
        return digest(self.scope, DIGEST_LENGTH)

    @property
    def sources(self) -> list[str]:
        return [source for source, _ in self.scope]

    @property
    def queries(self) -> list[Document | None]:
        return [query for _, query in self.scope]

    @property
    def writes_pairs(self) -> bool:
        """Whether it is a map-reduce's first stage, which writes beside the target."""
        return self.phase == "map"


def without_phase(name: str, phase: str) -> str:
    """Return the name that the user gave a builder, from the name of one of its stages."""
    return name.removesuffix(f" {phase}") if phase else name


def addresses(store_identities: list[str]) -> list[str]:
    """Return where the stores are. One in memory is made anew by each process, and has none."""
    return [identity if "://" in identity else "" for identity in store_identities]


def scope_of(lineage: Lineage) -> Scope:
    """Return the sources that a lineage reads, with their queries."""
    return [
        (source.store.identity, declared_query(source.given_query)) for source in lineage.sources
    ]
