"""A `BaseSink` and its state, behind the interface of a `Store`.

The engine plans and checks against the state, which has a copy of each result with its mark. The
`Mirror` keeps the sink equal to those copies. In addition to the stores beside any target, the
state has these:

    _marks     each result that the sink has taken, with its mark
    _intents   the writes that are under way or were cut short, as `intents.py` describes
    _sink      one document, `{"entry": "sink", "format": 1, "identity": ...}`
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.pages import pages
from prefect_builders.stores.adapters.marks_apart import MarksApart
from prefect_builders.stores.adapters.mirror import Mirror
from prefect_builders.stores.adapters.sink_generations import SinkGenerations
from prefect_builders.stores.base import Store
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.seams import BaseSink

FORMAT = 1
IF_GONE = (
    "If that process has gone, and the write is five minutes old, say so by running once with "
    "--take-over (take_over=True)."
)


class SinkStore(MarksApart):
    """Sends writes to a sink, and answers every read from the state, which has a copy of each.

    Attributes
    ----------
    next_count : float
        The `time.monotonic()` from which a watch may count the sink's rows again.
    next_undo : float
        The same for undoing late writes.
    """

    takes_bare_results = True

    def __init__(self, sink: BaseSink, state: Store) -> None:
        self.wrapped = sink
        self._state = state
        self.mirror = Mirror(sink, state)
        self.next_count = 0.0
        self.next_undo = 0.0
        self.generation = state.generation
        super().__init__(sink.key, sink.last_updated_field, validator=sink.validator)

    @property
    def name(self) -> str:
        return self.wrapped.name

    @property
    def identity(self) -> str:
        return self.wrapped.identity

    @property
    def shared(self) -> bool:
        return self.wrapped.shared and self._state.shared

    @property
    def networked(self) -> bool:
        return self.wrapped.networked and self._state.networked

    @property
    def has_local_server(self) -> bool:
        return self._state.has_local_server

    @property
    def in_memory(self) -> bool:
        return self._state.in_memory

    @property
    def reads_a_copy(self) -> bool:
        return True

    @property
    def _marks(self) -> Store:
        return self.mirror.copies

    def connect(self, force_reset: bool = False) -> None:
        self._state.connect(force_reset)
        self.wrapped.connect()

    def connect_without_creating(self) -> None:
        self._state.connect_without_creating()
        self.wrapped.connect()

    def close(self) -> None:
        self.wrapped.close()
        self.mirror.close()
        self._state.close()

    # The builder's records

    def sibling(self, suffix: str, key: str) -> Store:
        return self._state.sibling(suffix, key)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        self._marks.prepare(covering, unique=unique)

    # Whose rows the sink holds

    def side_suffixes(self) -> list[str]:
        return self._state.side_suffixes()

    def side_store(self, suffix: str) -> Store:
        return self._state.side_store(suffix)

    def generations(self) -> SinkGenerations | None:
        of_sink = self.wrapped.generations()
        of_state = self._state.generations()
        if of_sink is None or of_state is None:
            return None
        return SinkGenerations(of_sink, of_state, SinkStore)

    def check_as_target(self) -> None:
        self._state.check_as_target()
        known = self._record()
        if known is not None and known["format"] > FORMAT:
            raise StoreConfigurationError(
                f"{self._state.name} has format {known['format']}, but this release reads up to "
                f"format {FORMAT}. Upgrade prefect-builders."
            )

    def claim(self, take_over: bool) -> None:
        """Make the sink ready for a run. Refuse one that has rows of which the state knows nothing.

        Those are either someone else's, or were built with a state that has since been lost.
        """
        self.check_as_target()
        is_claimed = self._is_claimed()
        if not (is_claimed or take_over):
            self._refuse_another_sink()
            self._refuse_unknown_rows()
        if take_over:
            self.mirror.intents.end_overdue()
        self.wrapped.begin_writing()
        if not is_claimed:
            self._marks.prepare([])
            self.mirror.resend(row.key for row in self.mirror.all_rows())
            with closing(self.sibling("_sink", "entry")) as record:
                record.update({"entry": "sink", "format": FORMAT, "identity": self._known_as})

    @property
    def _known_as(self) -> str:
        """The sink's identity as its state records it. It does not change if the state is moved."""
        return self.identity.replace(self._state.identity, "state")

    def _record(self) -> Document | None:
        with closing(self.sibling("_sink", "entry")) as record:
            return record.query_one()

    def _is_claimed(self) -> bool:
        known = self._record()
        return known is not None and known["identity"] == self._known_as and self._marks.exists()

    def _refuse_another_sink(self) -> None:
        known = self._record()
        if known is not None and known["identity"] != self._known_as:
            raise StoreConfigurationError(
                f"{self._state.name} is the state of {known['identity']}, so it does not say what "
                f"{self.identity} holds. Give each sink a state of its own. If the sink has only "
                "moved, run with --take-over (take_over=True), which sends it every row again."
            )

    def _refuse_unknown_rows(self) -> None:
        count = self.wrapped.count_rows()
        if self._is_claimed():  # Another first run has begun meanwhile, and the rows are its own.
            return
        if count:
            raise StoreConfigurationError(
                f"{self.name} is not empty, but its state {self._state.name} has no record of its "
                "rows. Check that both are the ones you mean. To replace the rows, and delete "
                "those that no build gives, run with --take-over (take_over=True). Nothing was "
                "changed."
            )
        if count is None and not self._is_staged_beside_known_rows():
            raise StoreConfigurationError(
                f"{self.name} cannot be read, and its state {self._state.name} has no record of "
                "it, so rows that it has from before would stay for ever. If it is new and empty, "
                "say so by running once with --take-over (take_over=True). If the state was lost, "
                "empty the sink first. A sink that can be read (read=) needs neither. Nothing was "
                "changed."
            )

    def _is_staged_beside_known_rows(self) -> bool:
        live_state = self._state.live
        return live_state is not None and SinkStore(self.wrapped, live_state)._is_claimed()

    def wait_for_writers(self, take_over: bool) -> None:
        """Return once no write is under way. Raise if one does not end, since it may yet land."""
        if take_over:
            self.mirror.intents.end_overdue()
        if writers := self.mirror.intents.wait_for_writers():
            raise StoreConfigurationError(
                f"a write to {self.name} has not ended ({writers[0]}), and could land in the "
                f"wrong release. Try again once it has. {IF_GONE} Nothing was changed."
            )

    # Writing

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        if reasons := self.mirror.put(rows, new):
            raise Refused(reasons)

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        if list(fields) != [self.key]:
            raise StoreConfigurationError(
                f"{self.name} can only be written by its key {self.key!r}."
            )
        return self.mirror.put([Encoded(key, data) for (key,), data in rows], new=False)

    def delete(self, keys: Sequence[Any]) -> None:
        self.mirror.delete(keys)

    def remove_docs(self, criteria: Document) -> None:
        found = self._marks.scan(self.key, [self.key], criteria)
        for keys in pages(get_path(document, self.key) for document in found):
            self.delete(keys)
