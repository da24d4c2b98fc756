"""Our stores pass the contract kit, and the kit fails a source or a sink that is broken."""

import pytest

from prefect_builders.stores import MemoryStore
from prefect_builders.testing import SinkContract, SourceContract, StoreContract
from tests.integration.stores.test_own_store import WithRecords
from tests.integration.stores.test_seams import DictSink, DictSource


class TestOurStores(StoreContract):
    """The fixture `store` is each of our back ends in turn."""


class TestAReplicaSet(StoreContract):
    @pytest.fixture
    def store(self, replicated):
        return replicated("items", key="k")


class TestAUsersStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        with WithRecords(tmp_path / "own.db", key="k") as store:
            yield store


def test_a_revision_that_stands_still_is_caught():
    class Contract(SourceContract):
        remove = None

        def write(self, source, document):
            source.rows[document["k"]] = 0, document

    with pytest.raises(AssertionError):
        Contract().test_an_edit_changes_its_own_revision_and_no_other(DictSource())


def test_a_sink_that_never_deletes_is_caught():
    class Contract(SinkContract):
        def read(self, sink):
            return sink.rows.values()

    sink = DictSink(MemoryStore())
    sink.delete = lambda keys: None
    with pytest.raises(AssertionError, match="the keys are"):
        Contract().test_a_builder_keeps_it_in_step(sink)
