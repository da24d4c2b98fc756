"""`Builder`, the base class of every builder. A hand-written builder derives from it directly."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Self, Unpack

from prefect_builders.engine.checks import validate_checks
from prefect_builders.engine.indexes import GivenIndex, as_indexes
from prefect_builders.engine.options import Options, RunOptions
from prefect_builders.engine.protocol import CHUNK_SIZE
from prefect_builders.engine.report import Report
from prefect_builders.engine.start import run_serially
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Index
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.parameters import arguments, is_secret, parameters
from prefect_builders.releases import staging
from prefect_builders.releases.automatic import run_or_release, selection_of
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.secrets import conceal, remember


class Builder(ABC):
    """Reads items from source stores, processes each one, and writes the results to targets.

    Parameters
    ----------
    sources, targets : Store or list of Store
        What the builder reads and writes.
    chunk_size : int
        The most results that `update_targets` gets at once.
    timeout : float, optional
        Seconds after which `process_item` is killed.
    checks : list of callable, optional
        Each is given the target, or each of the targets, after a run's writes, and fails by raising
        or by returning False. Until it passes, runs fail and builders downstream are held back.
    error_details : bool
        False keeps the messages of errors, and the keys of items, from Prefect. It then gets only
        an error's type, file and line. A template's failure log has the rest.
    indexes : list, optional
        The indexes that the target's readers need. Every run makes those that are missing. Each is
        a field, a list of fields, or a dict of fields with 1 or -1 for their directions.

    Attributes
    ----------
    idempotent : bool
        Set it to False if writing a batch twice does harm. No write is then repeated.
    build_mode : str, optional
        Where the methods run: "chunks", "batches", "one worker" or "one process". By default it
        is the most parallel of these that gives the result of a serial run.
    total : int or None
        `get_items` may set it to the number of items, for the progress display.
    logger : logging.Logger
        In a flow, its records reach Prefect's logs from every process.
    """

    idempotent: ClassVar[bool] = True
    build_takes_checks: ClassVar[bool] = True
    timeout: float | None = None
    error_details: bool = True
    build_mode: str | None = None
    build_indexes: tuple[Index, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        builder = super().__new__(cls)
        # Keep the constructor's arguments, whichever subclass's `__init__` takes them.
        vars(builder)["_arguments"] = (args, kwargs)
        return builder

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Read the methods' source now, as the file may be edited before the builder runs.
        for _, function in source_code.methods(cls):
            source_code.remember(function)

    def __init__(
        self,
        sources: Store | Iterable[Store],
        targets: Store | Iterable[Store],
        chunk_size: int = CHUNK_SIZE,
        timeout: float | None = None,
        checks: Sequence[Callable[..., Any]] | None = None,
        error_details: bool | None = None,
        indexes: Sequence[GivenIndex] | None = None,
    ) -> None:
        self.sources = list(sources) if isinstance(sources, Iterable) else [sources]
        self.targets = list(targets) if isinstance(targets, Iterable) else [targets]
        self.chunk_size = chunk_size
        self.total: int | None = None
        self.logger = logging.getLogger(type(self).__name__)
        if timeout is not None:  # a subclass may have set its own already
            self.timeout = timeout
        if checks is not None:
            validate_checks(checks, self.targets)
            self.checks = checks
        if indexes is not None:
            self.build_indexes = as_indexes(indexes, self.targets)
        if error_details is not None:
            if not isinstance(error_details, bool):
                raise ConfigurationError(
                    f"error_details must be True or False, not {error_details!r}."
                )
            self.error_details = error_details

    def connect(self) -> None:
        """Connect the stores. It is called in each process that uses the builder."""
        may_be_secret = {
            name: value
            for name, value in parameters(self).items()
            if isinstance(value, str) or is_secret(name, value)
        }
        remember(may_be_secret)
        for store in self.sources + self.targets:
            store.connect()

    def prechunk(self, number_splits: int) -> Iterable[dict[str, Any]]:
        """Split the work: yield, for each chunk, the attributes to set on the builder.

        Optional. With it, each worker reads and writes its own chunks.
        """
        raise NotImplementedError

    @abstractmethod
    def get_items(self) -> Iterable[Any]:
        """Return the items to process, as a list, a cursor or a generator."""

    def process_item(self, item: Any) -> Any:
        """Return the item's result, or None to drop it."""
        return item

    @abstractmethod
    def update_targets(self, items: list[Any]) -> None:
        """Write one batch of results."""

    def finalize(self) -> None:
        """Close the stores. It is called once, and only after a complete run."""
        for store in self.sources + self.targets:
            as_store(store).close()

    def run(
        self, log_level: int | None = None, *, stage: bool = False, **options: Unpack[RunOptions]
    ) -> Report:
        """Build here and now, one item at a time, without Prefect and without retries.

        A template's failed items are in the report. Any other error is raised.

        Parameters
        ----------
        log_level : int, optional
            Print this builder's log records of that level and above.
        stage : bool
            Build beside the live target, for `diff` and `publish`.
        **options
            As in `Options`, but for `workers`, `retries` and `retry_delay`.
        """
        run = partial(run_serially, log_level=log_level)
        if stage:
            return staging.stage(selection_of(self, run), serial_options(options))
        return run_or_release(self, serial_options(options), run)

    def as_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments in monty's form, without any secret."""
        from monty.json import jsanitize

        given = arguments(self)
        values = {
            name: conceal(value)
            for name, value in parameters(self).items()
            if name in given and not is_secret(name, value)
        }
        plain = jsanitize(values, strict=True, allow_bson=True, recursive_msonable=True)
        return {"@module": type(self).__module__, "@class": type(self).__name__, **plain}

    @classmethod
    def from_dict(cls, d: dict[str, Any]) -> Self:
        """Make a builder from the result of `as_dict`."""
        from monty.json import MontyDecoder

        decode = MontyDecoder().process_decoded
        return cls(**{name: decode(value) for name, value in d.items() if name[0] != "@"})


def serial_options(given: RunOptions) -> Options:
    """Return the options for a run in the calling thread. Refuse those that only a flow takes."""
    if flows_only := sorted({"workers", "retries", "retry_delay"} & set(given)):
        raise ConfigurationError(f"run() is serial. For {flows_only[0]}, use builder_flow.")
    return Options(**given, retries=0, workers=1)
