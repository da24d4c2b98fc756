"""`IncrementalBuilder`, the base class of the templates and of `MapReduceBuilder`.

It holds their common settings, and the methods `plan`, `diff`, `publish`, `rollback` and
`failures`. The members that start with `build_` are for the engine. A builder is *listed* with the
others in its file or pipeline, which is how builders that share a target know of each other.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, Unpack, cast

from prefect_builders.builders.base import Builder, serial_options
from prefect_builders.builders.settings import BuilderSettings
from prefect_builders.engine.inspection.plans import failures_of, plan_of
from prefect_builders.engine.options import Options, PlanOptions, RunOptions
from prefect_builders.engine.report import Report
from prefect_builders.engine.start import run_serially
from prefect_builders.errors import BuildersError, ConfigurationError
from prefect_builders.incremental.expiry import Expires, check_expires
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.lookups.lookup import Lookup, check_lookups, lookups_of
from prefect_builders.incremental.manifest.identity import Identity, Scope
from prefect_builders.incremental.manifest.listing import Listing
from prefect_builders.incremental.moving_query import Query
from prefect_builders.incremental.plan import Plan
from prefect_builders.incremental.reads.frozen_query import calling_lines
from prefect_builders.incremental.reads.store_reads import ConstructorReads, watch_stores
from prefect_builders.incremental.reads.tracking import undeclared_stores
from prefect_builders.releases.automatic import selection_of
from prefect_builders.releases.diff import SAMPLES, Diff, diff
from prefect_builders.releases.publishing import publish
from prefect_builders.releases.rollback import discard_staged, roll_back
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.seams import BaseSink, Source


class IncrementalBuilder(Builder):
    """A template or a map-reduce: it has one target, and rebuilds only what is stale.

    Parameters
    ----------
    query : dict or callable, optional
        Build only from source documents that match. A function is given the present time, in UTC
        and with its zone, and returns the query.
    projection : list of str, optional
        Read only these fields, beside the key and `last_updated`.
    timeout : float
        Seconds after which an item is killed and recorded as failed. 0 is no limit.
    store_process_time : bool
        Record the seconds that each item took in `_process_time`.
    retry_failed : bool
        Try failed items again in every run, even if nothing changed.
    compare_content : bool, optional
        By default, a source without a change feed is read in full to find what changed. False
        vouches that every edit moves `last_updated`, so that the dates are enough. True puts the
        content into every revision, with a feed too.
    ignore_last_updated : bool
        The function is not given the source's `last_updated`, and the results do not get it. So an
        edit that moves only that date builds nothing, and one with an equal result writes nothing.
    lookups : dict of Lookup, optional
        The documents that an item refers to in other stores. The function gets each as a keyword.
    expires : timedelta or callable, optional
        When to build an item again although nothing has changed: so long after it was built, or
        after the time that `expires(item, result)` gives. None from the function means never.
    archive : bool
        Its documents outlive their sources, and go on counting downstream.
    max_delete : float
        The share of its items that one run may delete or orphan, if they are more than 100.
    name : str, optional
        Names the flow, and tells this builder's documents from others' in a shared target.
    shares_target : bool
        Builders that are not listed with it may write its target too, if each says so.
    staged : bool
        Whenever its fingerprint changes, a run builds beside the target, and publishes the result
        in one step if all is well.
    version : optional
        Change it to rebuild everything. While it is None, any change to the code does.
    track : list, optional
        Libraries, by name, and files, as paths, whose changes rebuild everything.
    untracked : list, optional
        What does not decide the results: parameters, attributes and globals by name, files and
        folders as paths, and "clock".

    Those from `lookups` on can be class attributes too.
    """

    lookups: Mapping[str, Lookup] | None = None
    expires: Expires | None = None
    archive: bool = False
    max_delete: float = 0.5
    name: str = "IncrementalBuilder"
    shares_target: bool = False
    staged: bool = False
    version: Any = None
    track: Sequence[str | Path] = ()
    untracked: Sequence[str | Path] = ()

    build_listing: Listing | None = None
    """The files and pipelines that list it. It is None for a builder that is run by itself."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        builder = super().__new__(cls, *args, **kwargs)
        vars(builder).update(build_constructor_reads=ConstructorReads())
        watch_stores()
        return builder

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(
        self,
        sources: Source | Iterable[Source],
        target: BaseSink,
        *,
        query: Query = None,
        projection: list[str] | None = None,
        timeout: float | None = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        compare_content: bool | None = None,
        ignore_last_updated: bool = False,
        lookups: Mapping[str, Lookup] | None = None,
        expires: Expires | None = None,
        archive: bool | None = None,
        max_delete: float | None = None,
        name: str | None = None,
        shares_target: bool | None = None,
        staged: bool | None = None,
        version: Any = None,
        track: Sequence[str | Path] | None = None,
        untracked: Sequence[str | Path] | None = None,
        **kwargs: Unpack[BuilderSettings],
    ) -> None:
        _check_what_is_read(query, projection)
        check_expires(expires)
        if lookups is not None:
            check_lookups(lookups)
        self.build_made_at = calling_lines()
        # Subclasses nearly always have stores here, and call a store's methods on them.
        self.target = cast(Store, target)
        self.query = query
        self.projection = projection
        self.store_process_time = store_process_time
        self.retry_failed = retry_failed
        self.compare_content = compare_content
        self.ignore_last_updated = ignore_last_updated
        self.kwargs = getattr(self, "kwargs", kwargs)
        self.build_override(
            archive=archive,
            max_delete=max_delete,
            name=name or None,
            version=version,
            track=track,
            untracked=untracked,
            lookups=lookups,
            shares_target=shares_target,
            staged=staged,
            expires=expires,
        )
        self._was_given_a_name = bool(name)
        if not (isinstance(self.max_delete, int | float) and 0 <= self.max_delete <= 1):
            raise ConfigurationError(
                f"max_delete must be a share from 0 to 1, not {self.max_delete!r}."
            )
        if not isinstance(self.shares_target, bool):
            raise ConfigurationError(
                f"shares_target must be True or False, not {self.shares_target!r}."
            )
        if not isinstance(staged, bool | None):
            raise ConfigurationError(f"staged must be True or False, not {staged!r}.")
        stores = cast("Store | Iterable[Store]", sources)
        super().__init__(stores, [self.target], timeout=timeout or None, **kwargs)
        for lookup in lookups_of(self).values():
            if not any(lookup.store is source for source in self.sources):
                self.sources.append(cast(Store, lookup.store))

    def build_override(self, **settings: object) -> None:
        """Let each setting that was given, and so is not None, override its class attribute."""
        for name, value in settings.items():
            if value is not None:
                vars(self)[name] = value

    def plan(self, **options: Unpack[PlanOptions]) -> Plan:
        """Say what `run` would do with these options, and why. Nothing is written."""
        return plan_of(self, Options(**options))

    def diff(self, samples: int = SAMPLES) -> Diff:
        """Compare all the staged documents with the live ones. Nothing is written."""
        [found] = diff(selection_of(self, run_serially), samples)
        return found

    def publish(self, **options: Unpack[RunOptions]) -> Report:
        """Catch up on the edits since staging, run the checks, and make the staged target live.

        If the report is not `ok`, the live target is as it was.
        """
        return publish(selection_of(self, run_serially), serial_options(options))

    def rollback(self, *, staged: bool = False) -> Report:
        """Make the previous release live again or, with `staged`, discard the staged one."""
        selection = selection_of(self, run_serially)
        return discard_staged(selection) if staged else roll_back(selection)

    def failures(self) -> Iterator[Failure]:
        """Yield the items whose last attempt failed, in key order."""
        return failures_of(self)

    @abstractmethod
    def build_identities(self) -> list[Identity]:
        """Return the builder's identity, or that of each of its phases."""

    def build_lookups(self) -> dict[str, Lookup]:
        """Return the look-ups in order of their names.

        Their stores must be among `sources`, because a pipeline is ordered by those.
        """
        lookups = lookups_of(self)
        for name, lookup in lookups.items():
            if as_store(lookup.store).identity == as_store(self.target).identity:
                raise ConfigurationError(
                    f"the look-up {name!r} reads the target of {self.name}, so each run would "
                    "change its own input. Look into the source, or add a second builder."
                )
            if not any(lookup.store is source for source in self.sources):
                raise ConfigurationError(
                    f"{self.name} was given the look-up {name!r} after it was made. "
                    "Pass lookups= to its constructor, or to super().__init__."
                )
        return lookups

    def build_inputs(self) -> list[Store]:
        """Return the builder's sources, and the stores that its code reads by itself."""
        known = {as_store(source).identity for source in self.sources}
        others = {as_store(store).identity: store for store in undeclared_stores(self)}
        undeclared = [store for identity, store in others.items() if identity not in known]
        return list(map(as_store, [*self.sources, *undeclared]))

    def build_default_name(self) -> str:
        return type(self).__name__

    @property
    def build_named(self) -> bool:
        """Whether the user chose its name."""
        return self._was_given_a_name or self.name != self.build_default_name()

    def build_identity_over(self, scope: Scope) -> Identity:
        """Return who the builder is, given its sources and the query on each."""
        in_a_list = self.build_listing is not None
        return Identity(
            self.name,
            self.build_named,
            scope,
            shares_target=self.shares_target,
            in_a_list=in_a_list,
        )

    def build_listed(self) -> list[Identity]:
        """Return the other builders of the same target that are listed with this one."""
        return self._listed_writers(self.target)

    def build_awaits_upstream(self) -> bool:
        """Say whether sources are missing only because their listed builders have yet to run."""
        missing = [source for source in self.sources if not as_store(source).exists()]
        return bool(missing) and all(map(self._listed_writers, missing))

    def _listed_writers(self, store: Any) -> list[Identity]:
        """Return the identities of the other listed builders whose target is this store."""
        wanted = as_store(store).identity
        listed = self.build_listing.others() if self.build_listing else []
        others = [other for other in listed if isinstance(other, IncrementalBuilder)]
        writers = [other for other in others if _target_of(other) == wanted]
        return [identity for other in writers for identity in _identities_of(other)]


def _check_what_is_read(query: object, projection: object) -> None:
    """Refuse a `query` or a `projection` that has the wrong form."""
    excludes = isinstance(projection, Mapping) and not all(projection.values())
    if isinstance(projection, str) or excludes:
        raise ConfigurationError(f"projection must list the fields to read, not {projection!r}.")
    if not (isinstance(query, Mapping | None) or callable(query)):
        raise ConfigurationError(f"query must be a dict, or a function of now, not {query!r}.")


def _target_of(builder: IncrementalBuilder) -> str | None:
    """Return the identity of its target, or None if that takes a login that is not set here."""
    with suppress(BuildersError):
        if is_store(builder.target):
            return as_store(builder.target).identity
    return None


def _identities_of(builder: IncrementalBuilder) -> list[Identity]:
    """Return a builder's identities, or only its name if its source's login is not set here."""
    try:
        return builder.build_identities()
    except BuildersError:
        return [builder.build_identity_over([])]
