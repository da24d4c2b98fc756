"""No size limit changes a result, or keeps a run from ending."""

import pytest

from prefect_builders import Lookup, MapBuilder, limits
from prefect_builders.engine.template.job import TemplateJob
from prefect_builders.errors import TerminalError
from prefect_builders.incremental.lineages.bundles import in_bundles
from prefect_builders.stores import MemoryStore
from tests.support import model
from tests.support.model_at_the_limits import ProjectAtTheLimits
from tests.support.model_with_everything import ProjectWithEverything
from tests.support.shop import Multiply, Sum, column, docs


class OftenOnWorkers(ProjectAtTheLimits):
    runs_on_workers = 0.15


class InTimeOnWorkers(ProjectWithEverything):
    runs_on_workers = 0.15


@pytest.mark.parametrize("seed", range(4))
def test_the_model_with_tiny_limits(sqlite, tmp_path, seed):
    assert model.live(sqlite, tmp_path, 120, seed, project=ProjectAtTheLimits)["green"]


@pytest.mark.parametrize(("kind", "seed"), [("mongo", 2), ("replicated", 4)])
def test_the_model_with_tiny_limits_on_servers_and_workers(request, tmp_path, kind, seed):
    endings = model.live(request.getfixturevalue(kind), tmp_path, 50, seed, project=OftenOnWorkers)
    assert endings["green"]
    assert endings["on workers"]


def test_the_model_with_a_file_and_a_clock_on_workers(sqlite, tmp_path):
    endings = model.live(sqlite, tmp_path, 80, first_seed=4, project=InTimeOnWorkers)
    assert endings["green"]
    assert endings["on workers"]


@pytest.mark.parametrize("sizes", [[40] * 50, [1, 400, 1, 1, 400], [400], [0] * 9])
@pytest.mark.parametrize("matches", [1, 25])
def test_every_read_of_a_bundle_makes_progress(monkeypatch, sizes, matches):
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 100)
    reads = []

    def read(bundle):
        reads.append(len(bundle))
        assert len(reads) <= 4 * len(sizes)
        return ((key, size / matches) for key, size in bundle for _ in range(matches))

    bundles = list(in_bundles(list(enumerate(sizes)), lambda size: 1, read))
    assert [key for bundle, _ in bundles for key, _ in bundle] == list(range(len(sizes)))
    assert sum(len(found) for _, found in bundles) == len(sizes) * matches


@pytest.mark.parametrize(("each", "size"), [(25, 1_000), (70, 0)])
def test_customers_with_more_orders_than_a_bundle_holds(mongo, each, size):
    customers, orders, target = (mongo(name, key="k") for name in ("customers", "orders", "sums"))
    customers.update([{"k": k} for k in range(1_000)])
    orders._collection.insert_many(
        {"k": k, "customer": k % 1_000, "text": "x" * size} for k in range(1_000 * each)
    )
    orders.ensure_index("customer")
    lookups = {"orders": Lookup(orders, on="k", to="customer", many=True)}
    builder = MapBuilder.from_function(
        lambda customer, orders: {"n": len(orders)}, customers, target, lookups=lookups
    )
    assert builder.run().built == 1_000
    assert target.distinct("n") == [each]
    assert builder.plan().unchanged == 1_000


def test_a_group_of_40_mb_after_a_small_one(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="g")
    source.update([{"k": k, "a": 1, "g": 0} for k in range(3)])
    source.update([{"k": k, "a": 1, "g": 1, "text": "x" * 2**20} for k in range(3, 43)])
    assert Sum(source, target).run(chunks=1).ok
    assert column(target, "sum") == {0: 3, 1: 40}


def test_a_chunk_that_settles_nothing_is_not_started_for_ever(monkeypatch):
    source = MemoryStore(key="k")
    source.update(docs())
    monkeypatch.setattr(TemplateJob, "advance", lambda job: True)
    with pytest.raises(TerminalError, match="makes no progress at 0"):
        Multiply(source, MemoryStore(key="k")).run()
