"""A hand-written builder that empties its target does so once, however it reaches the helper."""

from functools import partial

import pytest

from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from tests.support import clearing
from tests.support.shop import ChunkedDouble, docs

CLEANERS = {"all": partial(clearing.wipe)}


class Clearing(ChunkedDouble):
    def get_items(self):
        self.clear()
        return super().get_items()


class ThroughAModule(Clearing):
    def clear(self):
        clearing.wipe(self.target)


class ThroughALocalImport(Clearing):
    def clear(self):
        from tests.support.clearing import wipe as start_afresh

        start_afresh(self.target)


class ThroughAClass(Clearing):
    def clear(self):
        clearing.Janitor().tidy(self.target)


class ThroughATable(Clearing):
    def clear(self):
        CLEANERS["all"](self.target)


class ThroughAnAttribute(Clearing):
    def __init__(self, *stores):
        super().__init__(*stores)
        self.janitor = clearing.Janitor()

    def clear(self):
        self.janitor.tidy(self.target)


class ThroughAStaticMethod(Clearing):
    empty = staticmethod(clearing.wipe)

    def clear(self):
        self.empty(self.target)


class ReplacesItsOwnResults(ChunkedDouble):
    """It names its class in `get_items`, and removes documents only in `update_targets`."""

    def get_items(self):
        self.logger.debug(ReplacesItsOwnResults.__name__)
        return super().get_items()

    def update_targets(self, items):
        self.target.remove_docs({"k": {"$in": [item["k"] for item in items]}})
        super().update_targets(items)


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs())
    return source, sqlite("target", key="k")


@pytest.mark.parametrize("kind", Clearing.__subclasses__())
def test_the_builder_is_not_split_into_chunks(pair, kind):
    plan = plan_of(kind(*pair), Options())
    assert (plan.mode, plan.mode_reason) == ("batches", "get_items calls remove_docs")


def test_the_target_has_every_document(pair):
    source, target = pair
    assert run_locally(ThroughAModule(*pair), Options(workers=1, chunks=3)).ok
    assert sorted(target.distinct("k")) == sorted(source.distinct("k"))


def test_a_removal_in_another_method_leaves_the_chunks(pair):
    assert plan_of(ReplacesItsOwnResults(*pair), Options()).mode == "chunks"
