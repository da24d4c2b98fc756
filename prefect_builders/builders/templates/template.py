"""`Template`, the base class of the map, flat map, group, projection and enrich builders.

A subclass supplies `build_lineage`, which says how source documents make up items, and
`build_shape`, which turns results into documents. An incremental run reads, processes and writes
through the engine, and calls `get_items`, `process_item` or `update_targets` only if the user has
overridden that method. The versions here serve such overrides, and code that calls them directly.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.builders.settings import IncrementalSettings
from prefect_builders.calls.function import Function, is_async
from prefect_builders.engine.definition import TemplateDefinition, require_template
from prefect_builders.engine.door import describe
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import items_of
from prefect_builders.engine.shapes.shape import Shape
from prefect_builders.engine.template.by_hand import ItemsInHand
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.expiry import check_expires
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.answers import current_answers
from prefect_builders.incremental.manifest.identity import Identity, scope_of
from prefect_builders.incremental.moving_query import Query
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.skip import SKIP
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.codec_options import choices_in
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.seams import BaseSink, Source


class Template(IncrementalBuilder):
    """A builder that applies `unary_function` to the items that the planner finds stale.

    Parameters
    ----------
    delete_orphans : bool, optional
        What becomes of a target document whose source is gone or has left the query. By default it
        moves to `<target>._removed`. True deletes it. False marks it and leaves it in the target.
    timeout : float
        Seconds after which an item is killed and recorded as failed. 0 is no limit.
    concurrency : int, optional
        The calls of the function that are in flight at once, in the whole run. By default each
        worker makes one at a time.
    rate_limit : float, optional
        The most calls in a second, in the whole run.
    query, projection, store_process_time, retry_failed, **kwargs
        As for every `IncrementalBuilder`.

    The members that start with `build_` are the engine's. The prefix keeps them clear of the
    names in users' subclasses.
    """

    concurrency: int | None = None
    rate_limit: float | None = None

    build_keys: list[tuple[Any, Any]] | None = None
    """The keys, each with its hint, that one of `prechunk`'s chunks restricts `get_items` to."""
    build_items: Iterator[Any] | None = None
    """The items that the engine has read, on their way through an overridden `get_items`."""

    def __init__(
        self,
        sources: Source | Iterable[Source],
        target: BaseSink,
        query: Query = None,
        projection: list[str] | None = None,
        delete_orphans: bool | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        *,
        concurrency: int | None = None,
        rate_limit: float | None = None,
        **kwargs: Unpack[IncrementalSettings],
    ) -> None:
        self.delete_orphans = delete_orphans
        self.build_in_hand = ItemsInHand()
        self.build_override(concurrency=concurrency, rate_limit=rate_limit)
        super().__init__(
            sources,
            target,
            query=query,
            projection=projection,
            timeout=timeout,
            store_process_time=store_process_time,
            retry_failed=retry_failed,
            **kwargs,
        )
        if isinstance(delete_orphans, str):
            raise ConfigurationError(
                f"delete_orphans is the text {delete_orphans!r}. Write True or False."
            )
        if self.archive and delete_orphans:
            raise ConfigurationError("archive=True keeps what delete_orphans=True would remove.")

    @abstractmethod
    def unary_function(self, item: Any, /, *args: Any, **answers: Any) -> Any:
        """Return the fields of the item's target document. This method may be async.

        It gets the answer of each look-up as a keyword. The signature is open, so that an override
        may name those as it likes.
        """

    @abstractmethod
    def build_lineage(self) -> Lineage:
        """Return the object that says which source documents make up each item."""

    @abstractmethod
    def build_shape(self) -> Shape:
        """Return the object that turns the function's results into this template's documents."""

    def build_definition(self, common: Definition) -> TemplateDefinition:
        """Add a template's facts to those that every builder has."""
        return TemplateDefinition(
            **vars(replace(common, find_inputs=self.build_inputs)),
            function=self.build_function(),
            shape=self.build_shape(),
            through_get_items=self.build_through_get_items,
            projection=tuple(self.projection or ()),
            version=self.version,
            retry_failed=self.retry_failed,
            delete_orphans=self.delete_orphans,
            archive=self.archive,
            max_delete=self.max_delete,
            expires=self.expires,
            compare_content=self.compare_content,
            new_lineage=self.build_lineage,
            new_target=self.build_target,
            result_settings=self.build_settings,
            identify=self.build_identity,
            find_listed=self.build_listed,
            awaits_upstream=self.build_awaits_upstream,
        )

    def build_described(self) -> TemplateDefinition:
        """Return the builder's definition as of now."""
        return require_template(describe(self))

    def build_target(self) -> Target:
        """Return the object through which the engine reads and writes the target's documents."""
        return Target(self.target)

    def build_function(self) -> Function:
        """Return the user's function, with the settings for calling it."""
        return Function(
            call=self.unary_function,
            is_async=is_async(self.unary_function),
            concurrency=self.concurrency,
            rate_limit=self.rate_limit,
        )

    def build_identity(self) -> Identity:
        """Return the facts by which the target's manifest recognises this builder."""
        identity = self.build_identity_over(scope_of(self.build_lineage()))
        return replace(identity, lineage=self.build_lineage)

    def build_identities(self) -> list[Identity]:
        return [self.build_identity()]

    def build_settings(self) -> Document:
        """Return the settings that decide the results, beside the parameters and the code."""
        source_and_target = (*self.sources[:1], self.target)
        fields = [[store.key, store.last_updated_field] for store in source_and_target]
        settings: Document = {"projection": sorted(self.projection or ()), "fields": fields}
        if self.ignore_last_updated:
            settings["ignore_last_updated"] = True
        if self.expires is not None:  # the marks hold what it gave, so an edit has to rebuild
            check_expires(self.expires)
            settings["expires"] = getattr(self.expires, "__func__", self.expires)
        choices = [
            choices_in(store.codec, store.name) for store in map(as_store, self.build_stores())
        ]
        if any(choices):
            settings["codec options"] = choices
        return settings

    def build_stores(self) -> list[Any]:
        """Return the stores whose codec options decide the results."""
        return [*self.sources, self.target]

    def build_fingerprint(self) -> TemplateFingerprint:
        return self.build_described().take_fingerprint()

    def ensure_indexes(self) -> None:
        """Make the target's indexes, but none on your own collections. An override may add more."""
        with closing(self.build_target()) as target:
            target.prepare()
        self.build_lineage().prepare()

    def prechunk(self, number_splits: int) -> Iterator[dict[str, Any]]:
        """Split the stale items. Flows use the same plan directly, without listing every key."""
        with planned(self.build_described(), Options()) as plan:
            for work in plan.findings.work.split(number_splits):
                yield {"build_keys": [(key, hint) for key, _, hint in work]}

    def get_items(self) -> Iterator[Any]:
        """Yield the stale items. An override may alter or filter those of `super()`."""
        if self.build_keys is not None:
            yield from (item for _, _, item, _ in self.build_lineage().read(self.build_keys))
        elif self.build_items is not None:
            yield from self.build_items
        else:
            yield from self.build_in_hand.stale_items(self.build_described())

    def build_through_get_items(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield what an overridden `get_items` makes of items that the engine has read."""
        self.build_items = items
        try:
            yield from items_of(self)
        finally:
            self.build_items = None

    def process_item(self, item: Any) -> Any:
        """Return the item's target document, its failure record, or `SKIP`."""
        shape = self.build_shape()
        envelope = shape.envelope(item)
        started = time.perf_counter()
        try:
            result = self.build_function().result_for(item, self.build_answers(item))
            if result is SKIP:
                self.build_in_hand.note_skipped(envelope[self.target.key])
                return SKIP
            return shape.documents(result, envelope, time.perf_counter() - started)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            return shape.record_of_error(envelope, error, time.perf_counter() - started)

    def build_answers(self, item: Any) -> Document:
        """Return the look-ups' answers for the item that is being processed, by their names."""
        if self.lookups is None:
            return {}
        answers = current_answers()
        if answers is None:  # The user is calling `process_item`, as in a test.
            return self.build_lineage().look_up(item)
        return answers

    def update_targets(self, items: list[Any]) -> None:
        """Write the results. A failure record never replaces a good document."""
        self.build_in_hand.delete_skipped(as_store(self.target))
        self.target.update(self.build_in_hand.to_write(items, Target(self.target)))
