"""What the templates have in common."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.calls.event_loop import wait_for
from prefect_builders.calls.function import Function, is_async
from prefect_builders.engine.modes import with_mode
from prefect_builders.engine.options import Options
from prefect_builders.engine.queries import why_no_match
from prefect_builders.engine.template.by_hand import ItemsInHand
from prefect_builders.engine.template.call_plan import planned_calls
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError, RetryLater
from prefect_builders.incremental import marks
from prefect_builders.incremental.expiry import check_expires, moment_of_expiry
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.answers import answers_of, current_stamp
from prefect_builders.incremental.manifest.identity import Identity, scope_of
from prefect_builders.incremental.moving_query import Query
from prefect_builders.incremental.plan import Plan
from prefect_builders.incremental.planner.work import as_plan
from prefect_builders.incremental.reads.tracking import TemplateFingerprint, template_fingerprint
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.codec_options import choices_in
from prefect_builders.stores.documents.values import Document
from prefect_builders.workers.faults import headline, user_traceback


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
        sources: Store | Iterable[Store],
        target: Store,
        query: Query = None,
        projection: list[str] | None = None,
        delete_orphans: bool | None = None,
        timeout: float = 0,
        store_process_time: bool = True,
        retry_failed: bool = True,
        *,
        concurrency: int | None = None,
        rate_limit: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.delete_orphans, self.build_in_hand = delete_orphans, ItemsInHand()
        given = {"concurrency": concurrency, "rate_limit": rate_limit}
        vars(self).update({setting: value for setting, value in given.items() if value is not None})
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
    def unary_function(self, item: Any) -> Any:
        """Return the fields of the item's target document. It may be async."""

    @abstractmethod
    def build_lineage(self) -> Lineage:
        """How the target derives from the sources."""

    @abstractmethod
    def build_envelope(self, item: Any) -> Document:
        """The fields that the target document has whatever the function does, by dotted path."""

    def build_target(self) -> Target:
        return Target(self.target)

    def build_function(self) -> Function:
        return Function(
            call=self.unary_function,
            is_async=is_async(self.unary_function),
            concurrency=self.concurrency,
            rate_limit=self.rate_limit,
        )

    def build_plain_function(self) -> Callable[..., Any] | None:
        """The function, if the engine may call it and store its result as a map's, by itself."""
        return None

    def build_identity(self) -> Identity:
        identity = self.build_identity_over(scope_of(self.build_lineage()))
        return replace(identity, lineage=self.build_lineage)

    def build_identities(self) -> list[Identity]:
        return [self.build_identity()]

    def build_settings(self) -> Document:
        """What decides the results beside the parameters and the code."""
        fields = [[s.key, s.last_updated_field] for s in (*self.sources[:1], self.target)]
        settings: Document = {"projection": sorted(self.projection or ()), "fields": fields}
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
        """The stores whose codec options decide the results."""
        return [*self.sources, self.target]

    def build_expiry(self, item: Any, result: Any) -> datetime | None:
        """When to build the item again, given the document or documents just made from it."""
        return moment_of_expiry(self.expires, item, result)

    def build_fingerprint(self) -> TemplateFingerprint:
        return template_fingerprint(self, self.build_settings())

    def ensure_indexes(self) -> None:
        """Make the target's indexes, but none on your own collections. An override may add more."""
        with closing(self.build_target()) as target:
            target.prepare()
        self.build_lineage().prepare()

    def plan(self, **options: Any) -> Plan:
        """What `run` would do with these options, and why. Nothing is written."""
        unbuilt = self.build_awaits_upstream()
        with planned(self, Options(**options), sources_may_be_missing=unbuilt) as plan:
            found, query = as_plan(plan.records, plan.findings, plan.reading), plan.options.query
            found = with_mode(found, self, plan.options)
            if not self.build_function().is_plain:
                with planned_calls(self, plan) as calls:
                    found = replace(found, calls=calls.calls, saved=calls.saved)
            note = why_no_match(query, self) if query and not (unbuilt or found.to_build) else ""
            return replace(found, notes=(*found.notes, note)) if note else found

    def failures(self) -> Iterator[Failure]:
        """The items whose last attempt failed, in key order."""
        with Records(self) as records:
            yield from records.failures()

    def prechunk(self, number_splits: int) -> Iterator[dict[str, Any]]:
        """Split the stale items. Flows use the same plan directly, without listing every key."""
        with planned(self, Options()) as plan:
            for work in plan.findings.work.split(number_splits):
                yield {"build_keys": [(key, hint) for key, _, hint in work]}

    def get_items(self) -> Iterator[Any]:
        """The stale items. An override may alter or filter what `super().get_items()` gives."""
        if self.build_keys is not None:
            yield from (item for _, _, item, _ in self.build_lineage().read(self.build_keys))
        elif self.build_items is not None:
            yield from self.build_items
        else:
            yield from self.build_in_hand.stale_items(self)

    def process_item(self, item: Any) -> Any:
        """The item's target document, or its failure record."""
        envelope, started = self.build_envelope(item), time.perf_counter()
        try:
            result = self.build_result(item, self.build_answers(item))
            return self.build_documents(result, envelope, started)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            return self.build_raised(envelope, error, started)

    def build_raised(self, envelope: Document, error: BaseException, started: float) -> Document:
        """The failure record for what the function raised."""
        record = self.build_failure(envelope, headline(error), user_traceback(error))
        if isinstance(error, RetryLater):
            record[marks.FIELD]["retry_later"] = error.seconds
        return self._timed(record, started)

    def build_result(self, item: Any, answers: Document) -> Any:
        """What the function gives for one item, with no limit and no cache."""
        return wait_for(self.unary_function(item, **answers))

    def build_fields(self, result: Any) -> Any:
        """The function's result as plain values, which `build_documents` takes in its place."""
        return as_fields(result)

    def build_answers(self, item: Any) -> Document:
        """The answers of the look-ups for the item that is being processed, by their names."""
        if self.lookups is None:
            return {}
        if (stamp := current_stamp.get()) is None:  # the user calls it, as in a test
            return self.build_lineage().look_up(item)
        return answers_of(stamp)

    def build_documents(self, result: Any, envelope: Document, started: float) -> Any:
        """Put the function's result into its envelope."""
        fields = as_fields(result)
        fields.setdefault("state", "successful")
        return self._timed(enclose(fields, envelope), started)

    def build_failure(self, envelope: Document, error: str, traceback: str = "") -> Document:
        fields = {"state": "failed", "error": error, "_bt": datetime.now(UTC)}
        return enclose({**fields, marks.FIELD: {"error": error, "traceback": traceback}}, envelope)

    def _timed(self, document: Document, started: float) -> Document:
        document["_bt"] = datetime.now(UTC)
        if self.store_process_time:
            document["_process_time"] = time.perf_counter() - started
        return document

    def update_targets(self, items: list[Any]) -> None:
        """Write the results. A failure record never replaces a good document."""
        self.target.update(self.build_in_hand.to_write(items, Target(self.target)))


def as_fields(result: Any) -> Document:
    """A copy of the function's result, without the fields that belong to one stored document."""
    if type(result) is not dict and not isinstance(result, Mapping):
        exports = (getattr(result, name, None) for name in ("model_dump", "as_dict", "_asdict"))
        export = next(filter(None, exports), None)
        if not (export or hasattr(result, "__dataclass_fields__")):
            what = "None" if result is None else f"a {type(result).__name__}"
            raise TypeError(f"the function must return a dict of fields, and it returned {what}")
        result = (
            export() if export else {n: getattr(result, n) for n in result.__dataclass_fields__}
        )
    fields = dict(result)
    fields.pop("_id", None)
    fields.pop(marks.FIELD, None)
    fields.pop("_bt", None)
    fields.pop("_process_time", None)
    return fields


def enclose(fields: Document, envelope: Document) -> Document:
    """The fields with the envelope's values set over them. Neither is altered."""
    if "." not in "".join(envelope):
        return {**envelope, **fields, **envelope}
    document = dict(fields)
    for path, value in envelope.items():
        *parents, name = path.split(".")
        inner = document
        for parent in parents:
            inner[parent] = dict(inner[parent]) if isinstance(inner.get(parent), dict) else {}
            inner = inner[parent]
        inner[name] = value
    return document
