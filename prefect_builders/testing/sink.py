"""The tests that every `BaseSink` must pass."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import pytest

from prefect_builders import ConfigurationError, CopyBuilder
from prefect_builders.stores import BaseSink, Encoded, MemoryStore
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.values import Document
from prefect_builders.testing.samples import Samples, assert_holds


class SinkContract(Samples, ABC):
    """The tests that every `BaseSink` must pass.

    Name the subclass `Test...`. Give it a fixture `sink` that returns an empty sink with an empty
    state, and implement `read`, which looks at the data behind that sink.
    """

    @abstractmethod
    def read(self, sink: Any) -> Iterable[Document]:
        """Return every document that the sink holds, each with its key."""

    def put(self, sink: BaseSink, documents: list[Document]) -> None:
        """Give the sink these documents, as the engine does."""
        sink.connect()
        sink.put([Encoded(document[sink.key], to_bson(document)) for document in documents])

    def test_a_put_can_be_repeated(self, sink: BaseSink) -> None:
        documents = self.documents(sink.key, 3)
        for _ in range(2):
            self.put(sink, documents)
            assert_holds(self.read(sink), documents, sink.key)

    def test_a_put_replaces_only_the_document_with_its_key(self, sink: BaseSink) -> None:
        first, second = self.documents(sink.key, 2)
        self.put(sink, [first, second])
        edited = self.document(sink.key, 1, version=1)
        self.put(sink, [edited])
        assert_holds(self.read(sink), [first, edited], sink.key)

    def test_a_put_keeps_no_field_of_the_earlier_document(self, sink: BaseSink) -> None:
        document = self.document(sink.key, 0)
        self.put(sink, [document])
        dropped = next(name for name in document if name != sink.key)
        self.put(sink, [{name: document[name] for name in document if name != dropped}])
        [stored] = self.read(sink)
        assert stored.get(dropped) is None

    def test_a_delete_can_be_repeated_and_spares_other_keys(self, sink: BaseSink) -> None:
        first, second, never_put = self.documents(sink.key, 3)
        self.put(sink, [first, second])
        for _ in range(2):
            sink.delete([first[sink.key], never_put[sink.key]])
            assert_holds(self.read(sink), [second], sink.key)

    def test_a_pickle_of_a_shared_sink_writes_to_the_same_place(self, sink: BaseSink) -> None:
        first, second = self.documents(sink.key, 2)
        self.put(sink, [first])
        if not sink.shared:
            return
        copy = pickle.loads(pickle.dumps(sink))
        try:
            self.put(copy, [second])
            assert copy.identity == sink.identity
        finally:
            copy.close()
        assert_holds(self.read(sink), [first, second], sink.key)

    def test_a_builder_keeps_it_in_step(self, sink: Any) -> None:
        first, second, third = self.documents(sink.key, 3)
        source = MemoryStore(key=sink.key)
        source.update([first, second, third])
        builder = CopyBuilder(source, sink)
        assert builder.run(take_over=_cannot_be_read(sink)).built == 3
        assert builder.run().built == 0
        edited = self.document(sink.key, 1, version=1)
        source.update([edited])
        source.delete([first[sink.key]])
        report = builder.run()
        assert (report.built, report.deleted) == (1, 1)
        sink.connect()
        assert_holds(self.read(sink), [edited, third], sink.key)

    def test_a_release_is_staged_published_and_rolled_back_or_refused(self, sink: Any) -> None:
        old = self.documents(sink.key, 3)
        source = MemoryStore(key=sink.key)
        source.update(old)
        CopyBuilder(source, sink, version=1).run(take_over=_cannot_be_read(sink))
        new = [old[0], self.document(sink.key, 1, version=1), self.document(sink.key, 3)]
        source.remove_docs({})
        source.update(new)
        builder = CopyBuilder(source, sink, version=2)
        if sink.generations() is None:
            with pytest.raises(ConfigurationError):
                builder.run(stage=True)
            return

        def assert_live(documents: list[Document]) -> None:
            sink.connect()
            assert_holds(self.read(sink), documents, sink.key)

        assert builder.run(stage=True).ok
        assert_live(old)
        assert builder.publish().ok
        assert_live(new)
        report = builder.run()
        assert (report.ok, report.built) == (True, 0)
        assert builder.rollback().ok
        assert_live(old)
        assert CopyBuilder(source, sink, version=1).run().built == 2
        assert_live(new)


def _cannot_be_read(sink: BaseSink) -> bool:
    """Return whether a first run has to be told that the sink is empty."""
    sink.connect()
    return sink.count_rows() is None
