"""The tests that every `Source` must pass."""

import pickle
from abc import ABC, abstractmethod
from typing import Any

from prefect_builders import CopyBuilder
from prefect_builders.stores import Changes, MemoryStore, NoFeed, Source, as_store
from prefect_builders.stores.documents.values import Document
from prefect_builders.testing.samples import Samples, assert_holds


class SourceContract(Samples, ABC):
    """The tests that every `Source` must pass.

    Name the subclass `Test...`. Give it a fixture `source` that returns an empty source, and
    implement `write` and `remove`, which change the data behind that source.
    """

    @abstractmethod
    def write(self, source: Any, document: Document) -> None:
        """Insert the document, or replace the one that has its key."""

    @abstractmethod
    def remove(self, source: Any, key: Any) -> None:
        """Remove the document that has this key."""

    def fill(self, source: Source, count: int = 3) -> list[Document]:
        """Write so many documents, and return them."""
        source.connect()
        documents = self.documents(source.key, count)
        for document in documents:
            self.write(source, dict(document))
        return documents

    def test_revisions_list_each_key_once(self, source: Source) -> None:
        documents = self.fill(source)
        assert source.exists()
        keys = [key for key, _ in source.revisions()]
        assert sorted(keys) == sorted(document[source.key] for document in documents)
        assert sorted(source.all_keys()) == sorted(keys)

    def test_fetching_gives_the_keys_asked_for_and_skips_absent_ones(self, source: Source) -> None:
        first, _, third = self.fill(source)
        absent = self.document(source.key, 99)[source.key]
        # A look-up passes on whatever its items refer to, which may have another type.
        keys = [third[source.key], absent, first[source.key], -0.5]
        found = [document for _, document in source.fetch_documents(keys)]
        assert_holds(found, [first, third], source.key)

    def test_a_fetched_document_has_its_listed_revision(self, source: Source) -> None:
        self.fill(source)
        listed = dict(source.revisions())
        fetched = source.fetch_documents(list(listed))
        assert {document[source.key]: revision for revision, document in fetched} == listed

    def test_an_edit_changes_its_own_revision_and_no_other(self, source: Source) -> None:
        self.fill(source)
        before = dict(source.revisions())
        edited = self.document(source.key, 1, version=1)
        self.write(source, dict(edited))
        changed = [key for key, revision in source.revisions() if revision != before[key]]
        assert changed == [edited[source.key]]

    def test_a_key_that_comes_back_with_other_content_has_another_revision(
        self, source: Source
    ) -> None:
        key = self.fill(source)[1][source.key]
        before = dict(source.revisions())
        self.remove(source, key)
        assert key not in dict(source.revisions())
        self.write(source, self.document(source.key, 1, version=1))
        assert dict(source.revisions())[key] != before[key]

    def test_a_feed_names_every_change(self, source: Source) -> None:
        first, _, _ = self.fill(source)
        feed = source.feed()
        if isinstance(feed, NoFeed):
            assert feed.reason
            return
        position = feed.now()
        written = [self.document(source.key, number, version=1) for number in (1, 3)]
        for document in written:
            self.write(source, dict(document))
        self.remove(source, first[source.key])
        assert feed.wait(position, 10)
        changes = feed.read(position, 100)
        assert isinstance(changes, Changes)
        assert len(changes.ids) >= len(written) + 1
        named = {document[source.key] for document in as_store(source).by_id(changes.ids)}
        assert named >= {document[source.key] for document in written}

    def test_a_pickle_of_a_shared_source_sees_later_writes(self, source: Source) -> None:
        documents = self.fill(source)
        if not source.shared:
            return
        copy = pickle.loads(pickle.dumps(source))
        copy.connect()
        try:
            self.remove(source, documents[0][source.key])
            assert copy.identity == source.identity
            assert dict(copy.revisions()) == dict(source.revisions())
        finally:
            copy.close()

    def test_a_builder_follows_it_incrementally(self, source: Any) -> None:
        first, _, third = self.fill(source)
        target = MemoryStore(key=source.key)
        builder = CopyBuilder(source, target)
        assert builder.run().built == 3
        assert builder.run().built == 0
        source.connect()
        edited = self.document(source.key, 1, version=1)
        self.write(source, dict(edited))
        self.remove(source, first[source.key])
        report = builder.run()
        assert (report.built, report.deleted) == (1, 1)
        assert_holds(target.query(), [edited, third], source.key)
