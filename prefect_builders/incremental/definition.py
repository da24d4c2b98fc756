"""A builder as the engine knows it: a frozen, typed description.

`engine/door.py` makes one from the user's object. `engine/definition.py` adds the two kinds that
planning does not need to tell apart.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from prefect_builders.incremental.expiry import Expires
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.incremental.reads.tracking import TemplateFingerprint, template_fingerprint
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy
from prefect_builders.incremental.user_builder import UserBuilder, UserTemplate
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import LIVE

Check = Callable[..., Any]
Index = tuple[tuple[str, int], ...]
"""The fields of an index, each with its direction: 1 or -1."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Definition:
    """The facts about any builder, whether it is a template or written by hand.

    Attributes
    ----------
    builder : UserBuilder
        The user's object. It is here to be called, fingerprinted and sent to workers. Its settings
        are read from the other fields.
    sources : tuple of Store
        The stores that it declares as inputs. Those of its look-ups come last.
    lookups : mapping
        Its look-ups, in order of their names.
    timeout : float, optional
        The seconds after which an item is killed.
    idempotent : bool
        Whether a write may be repeated.
    checks : mapping
        The functions that judge its targets after a run, by name.
    indexes : tuple
        The indexes that its target's readers need.
    overrides : frozenset of str
        The names of the standard methods that the user has written, such as "update_targets".
    declared_mode : str, optional
        The builder's `build_mode`.
    is_incremental : bool
        Whether the planner chooses its items. Otherwise its own `get_items` does.
    staged : bool
        Whether each new fingerprint is staged and published, and never built in place.
    find_inputs : callable
        Returns every store whose changes can make the target stale, including those that the
        builder's code reads by itself.
    """

    builder: UserBuilder
    name: str
    logger: logging.Logger
    sources: tuple[Store, ...]
    targets: tuple[Store, ...]
    lookups: Mapping[str, Lookup]
    chunk_size: int
    timeout: float | None
    idempotent: bool
    checks: Mapping[str, Check]
    indexes: tuple[Index, ...]
    overrides: frozenset[str]
    declared_mode: str | None
    is_incremental: bool
    staged: bool = False
    find_inputs: Callable[[], list[Store]]

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.sources + self.targets

    @property
    def writes_a_staged_target(self) -> bool:
        return any(target.generation != LIVE for target in self.targets)

    @property
    def item_sources(self) -> list[Store]:
        """The sources that items are made from, and so that a run's query applies to."""
        looked_up = {id(as_store(lookup.store)) for lookup in self.lookups.values()}
        later = [store for store in self.sources[1:] if id(store) not in looked_up]
        return [*self.sources[:1], *later]


@dataclass(frozen=True, kw_only=True, eq=False)
class IncrementalDefinition(Definition):
    """What planning needs to know about a template, or about one phase of a map-reduce.

    The settings are the constructor's, which `IncrementalBuilder` and `Template` describe. The
    callables are evaluated when they are needed, because they open stores or read code, and
    because a builder's `connect` may still set its query.

    Attributes
    ----------
    new_lineage, new_target : callable
        Each returns a new object, as these hold the state of one run.
    result_settings : callable
        Returns the settings that decide the results, which belong in the fingerprint.
    identify : callable
        Returns the name and the scope by which the manifest knows the builder.
    find_listed : callable
        Returns the other builders of its target that are listed with it.
    awaits_upstream : callable
        Says whether a source is missing only because a builder listed with it has yet to run.
    """

    builder: UserTemplate
    version: Any
    retry_failed: bool
    delete_orphans: bool | None
    archive: bool
    max_delete: float
    expires: Expires | None
    compare_content: bool | None
    new_lineage: Callable[[], Lineage]
    new_target: Callable[[], Target]
    result_settings: Callable[[], Document]
    identify: Callable[[], Identity]
    find_listed: Callable[[], list[Identity]]
    awaits_upstream: Callable[[], bool]

    @property
    def target(self) -> Store:
        return self.targets[0]

    @property
    def orphan_policy(self) -> OrphanPolicy:
        return OrphanPolicy.of(self.archive, self.delete_orphans)

    def take_fingerprint(self) -> TemplateFingerprint:
        """Fingerprint the builder's code and values, and the stores that its code reads."""
        return template_fingerprint(self.builder, self.result_settings())
