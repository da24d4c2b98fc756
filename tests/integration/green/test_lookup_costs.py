"""What look-ups store and read, and that the link lists which keep marks small lose no change."""

import random

import bson
import pytest

from prefect_builders import SKIP, FlatMapBuilder, Lookup, MapBuilder, limits
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.stores import SQLiteStore
from tests.integration.stores.test_indexes import examined
from tests.integration.test_watch import watching
from tests.support.shop import column


def stars(product, reviews):
    return {"reviews": len(reviews), "stars": sum(review["stars"] for review in reviews)}


class Reviews:
    """Products 0 and 1 have `count` reviews each. Each has `variants` items."""

    def __init__(self, make, count, variants=1):
        self.products = make("products", key="k")
        self.products.update([{"k": k, "sku": k % 2} for k in range(2 * variants)])
        self.reviews = make("reviews", key="k")
        self.reviews.update([{"k": k, "sku": k % 2, "stars": 1} for k in range(2 * count)])
        self.views = make("views", key="k")
        self.lists = make("views._links", key="_id")
        lookups = {"reviews": Lookup(self.reviews, on="sku", to="sku", many=True)}
        self.builder = MapBuilder.from_function(stars, self.products, self.views, lookups=lookups)

    def follow(self):
        """Run from the feeds alone, and return the stars of the two products."""
        assert self.builder.plan().method.startswith("read the change feeds")
        assert self.builder.run().ok
        return [view["stars"] for view in self.views.query(sort={"k": 1}, limit=2)]


def size_of(*stores):
    return sum(len(bson.encode(document)) for store in stores for document in store.query())


@pytest.fixture(params=["sqlite", "replicated"])
def with_feeds(request):
    return request.getfixturevalue(request.param)


def test_a_mark_does_not_grow_with_the_matches_and_items_share_their_links(sqlite):
    shop = Reviews(sqlite, 2_500, variants=3)
    shop.builder.run()
    assert max(len(bson.encode(view["_build"])) for view in shop.views.query()) < 1_000
    assert size_of(shop.lists) < 15 * 5_000

    before = set(shop.lists.distinct("_id"))
    shop.reviews.update({"k": -1, "sku": 0, "stars": 1})
    assert shop.follow() == [2_501, 2_500]
    assert len(before ^ set(shop.lists.distinct("_id"))) == 4  # a part and its parent, old and new


def test_each_kind_of_change_to_one_of_many_matches_is_followed(with_feeds):
    shop = Reviews(with_feeds, 30)
    run_locally(shop.builder, Options(workers=1))
    shop.reviews.delete([0])
    assert shop.builder.plan().method == "read the change feeds: 1 changed document"
    assert shop.follow() == [29, 30]
    shop.reviews.update({"k": 2, "sku": 1, "stars": 1})
    assert shop.follow() == [28, 31]

    shop.reviews.delete([4])  # and loaded again, under a new `_id`
    shop.reviews.update({"k": 4, "sku": 0, "stars": 1})
    assert shop.builder.run().built == 0
    shop.reviews.delete([4])
    assert shop.follow() == [27, 31]

    shop.products.delete([1])
    assert shop.follow() == [27]
    assert sum(len(each["_build"]["from"]) for each in shop.lists.query()) <= 27 + 28


def test_an_edit_reads_only_the_matches_of_its_own_reference(replicated):
    shop = Reviews(replicated, 30)
    shop.products.update([{"k": k, "sku": k} for k in range(2, 30)])
    shop.reviews.update([{"k": k, "sku": 2 + k % 28, "stars": 1} for k in range(60, 900)])
    shop.reviews.ensure_index("sku")
    shop.builder.run()
    shop.reviews.delete([0])
    assert examined(shop.reviews, shop.builder.run) < 150
    assert shop.follow() == [29, 30]


@pytest.mark.parametrize("loss", ["emptied", "dropped"])
def test_lists_that_were_lost_are_written_again(replicated, loss):
    shop = Reviews(replicated, 30)
    shop.builder.run()
    if loss == "dropped":
        shop.lists._collection.drop()
    else:
        shop.lists.remove_docs({})
    shop.reviews.delete([1])
    assert shop.builder.run().built == 1
    shop.reviews.delete([0])
    assert shop.follow() == [29, 29]


def test_a_watch_follows_a_second_hop_with_many_matches_and_skips(with_feeds):
    def if_reviewed(order, product, reviews):
        return stars(product, reviews) if len(reviews) >= 30 else SKIP

    shop = Reviews(with_feeds, 30)
    orders = with_feeds("orders", key="k")
    orders.update([{"k": k, "product": k} for k in range(2)])
    lookups = {
        "product": Lookup(shop.products, on="product"),
        "reviews": Lookup(shop.reviews, on="sku", to="sku", via="product", many=True),
    }
    builder = MapBuilder.from_function(if_reviewed, orders, shop.views, lookups=lookups)
    with watching(builder) as until:
        until(lambda: column(shop.views, "reviews") == {0: 30, 1: 30})
        shop.reviews.delete([0])
        until(lambda: column(shop.views, "reviews") == {1: 30})
        shop.reviews.update({"k": 1, "sku": 0, "stars": 1})
        until(lambda: column(shop.views, "reviews") == {0: 30})
        shop.products.update({"k": 1, "sku": 0})
        until(lambda: column(shop.views, "reviews") == {0: 30, 1: 30})


def test_without_feeds_no_list_is_stored(mongo):
    shop = Reviews(mongo, 30)
    shop.builder.run()
    shop.reviews.delete([0])
    assert shop.builder.run().built == 1
    assert not shop.lists.exists()


def test_a_flat_maps_outputs_do_not_each_hold_all_the_links(sqlite):
    def lines(order, products):
        return [{"sku": product["k"], "price": product["price"]} for product in products]

    orders, products, target = (sqlite(name, key="k") for name in ("orders", "products", "lines"))
    orders.update({"k": 1, "lines": [{"sku": n} for n in range(1_000)]})
    products.update([{"k": n, "price": 1} for n in range(1_000)])
    lookups = {"products": Lookup(products, on="lines.sku", many=True)}
    builder = FlatMapBuilder.from_function(lines, orders, target, lookups=lookups)
    builder.run()
    assert size_of(target, sqlite("lines._links", key="_id")) < 1_000_000
    products.delete([7])
    assert builder.plan().method == "read the change feeds: 1 changed document"
    builder.run()
    assert target.count() == 999


class Counting(SQLiteStore):
    given = 0

    def _find(self, *arguments, **options):
        for found in super()._find(*arguments, **options):
            self.given += 1
            yield found


def rated(make, rates):
    """Return a builder of 600 sales, each of which has one of 900 rates."""
    pairs = [(code, day) for code in range(30) for day in range(30)]
    rates.update([{"k": k, "code": code, "day": day} for k, (code, day) in enumerate(pairs)])
    sales = make("sales", key="k")
    sales.update(
        [
            {"k": k, "code": code, "day": day}
            for k, (code, day) in enumerate(random.Random(0).sample(pairs, 600))
        ]
    )

    def check(sale, rate):
        assert rate["k"] == 30 * sale["code"] + sale["day"]
        return {}

    lookups = {"rate": Lookup(rates, on=["code", "day"], to=["code", "day"])}
    return MapBuilder.from_function(check, sales, make("rated", key="k"), lookups=lookups)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(limits, "LOOKUP_PAGE_ITEMS", 30)
    monkeypatch.setattr(limits, "COMBINATIONS_PER_QUERY", 20)
    monkeypatch.setattr(limits, "NEEDLESS_DOCUMENTS", 100)


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize(
    ("index", "most"), [(["code", "day"], 700), (["day", "code", "k"], 700), (["code"], 4_800)]
)
def test_a_lookup_on_two_fields_reads_few_mixtures_of_their_values(mongo, index, most):
    rates = mongo("rates", key="k")
    builder = rated(mongo, rates)
    rates._collection.create_index(index)

    def run():
        assert builder.run(chunks=1).built == 600

    assert examined(rates, run) < most


@pytest.mark.usefixtures("small_pages")
def test_so_does_one_in_a_sqlite_file(sqlite, tmp_path):
    rates = Counting(tmp_path / "test.db", "rates", key="k")
    assert rated(sqlite, rates).run(chunks=1).built == 600
    rates.close()
    assert rates.given < 6_000
