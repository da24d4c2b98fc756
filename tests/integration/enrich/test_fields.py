"""What an enricher does to the documents, and what it leaves alone."""

from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, Field

from prefect_builders import SKIP, EnrichBuilder, Lookup
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.errors import StoreError
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore
from tests.support.clusters import FAIL_POINTS, ReplicaSet, fail_point
from tests.support.tiny import tiny_limits


def slugify(product):
    return {"slug": product["name"].lower()}


def enricher(products, function=slugify, reads=("name",), writes=("slug",), **settings):
    return EnrichBuilder.from_function(function, products, reads, writes, **settings)


def held(store):
    return {each.pop("k"): each for each in store.query({}, {"_id": 0})}


def edit(store, key, **fields):
    store.update(store.query_one({"k": key}) | fields)


@pytest.fixture(params=["json", "sqlite", "replicated"])
def make(request, tmp_path):
    if request.param == "json":
        return lambda name, **kw: JSONStore(tmp_path / f"{name}.jsonl", read_only=False, **kw)
    return request.getfixturevalue(request.param)


def filled(store):
    store.update([{"k": 1, "name": "Tea", "stock": 5}, {"k": 2, "name": "Jam", "stock": 0}])
    return store


@pytest.fixture
def products(make):
    return filled(make("products", key="k"))


@pytest.fixture
def local():
    return filled(MemoryStore("products", key="k"))


def before_the_write(monkeypatch, store, action):
    """Have the application act once, after the enricher's last look and before its write."""
    original = type(store).edit_fields

    def edit_fields(self, edits):
        monkeypatch.undo()
        action()
        return original(self, edits)

    monkeypatch.setattr(type(store), "edit_fields", edit_fields)


def test_only_an_edit_to_an_input_or_an_output_rebuilds(products):
    builder = enricher(products)
    assert builder.run().built == 2
    assert held(products) == {
        1: {"name": "Tea", "stock": 5, "slug": "tea"},
        2: {"name": "Jam", "stock": 0, "slug": "jam"},
    }
    edit(products, 1, stock=4)
    report = builder.run()
    assert (report.built, report.unchanged) == (0, 2)

    edit(products, 1, name="Green")
    edit(products, 2, slug="typed by hand")
    assert builder.run().built == 2
    assert products.distinct("slug") == ["green", "jam"]
    assert builder.plan().to_build == 0


def test_dropped_fields_come_back_from_the_cache(products):
    builder = enricher(products, cache_on=["name"])
    assert builder.run().calls == 2
    products.update({"k": 1, "name": "Tea", "stock": 9})
    report = builder.run()
    assert (report.built, report.calls, report.saved) == (1, 0, 1)
    assert held(products)[1] == {"name": "Tea", "stock": 9, "slug": "tea"}


def test_a_write_in_the_last_moment_is_never_undone(products, monkeypatch):
    products.update([{"k": 3, "name": "Egg"}, {"k": 4, "name": "Oil"}])

    def application():
        edit(products, 1, stock=4)
        edit(products, 2, name="Honey")
        products.remove_docs({"k": 3})
        edit(products, 4, slug="mine", custom=True)

    builder = enricher(products, query={"custom": None})
    before_the_write(monkeypatch, products, application)
    assert builder.run(chunks=1).ok
    expected = {
        1: {"name": "Tea", "stock": 4, "slug": "tea"},
        2: {"name": "Honey", "stock": 0},
        4: {"name": "Oil", "slug": "mine", "custom": True},
    }
    assert held(products) == expected
    assert builder.run().built == 1
    expected[2]["slug"] = "honey"
    assert held(products) == expected


def test_a_dotted_input_ignores_its_neighbours(products, monkeypatch):
    def count(product):
        assert set(product) - {"_id"} == {"k", "lines"}
        return {"skus": [line.popitem()[1] for line in product["lines"] if len(line) == 1]}

    def set_count(number):
        products.update([{"k": key, "lines": [{"n": number, "sku": "a"}]} for key in (1, 2)])

    set_count(1)
    builder = enricher(products, count, ["lines.sku"], ["skus"])
    before_the_write(monkeypatch, products, lambda: set_count(2))
    builder.run(chunks=1)
    assert held(products)[1] == {"lines": [{"n": 2, "sku": "a"}], "skus": ["a"]}
    edit(products, 1, lines=[{"n": 3, "sku": "a"}])
    assert builder.run().built == 0


def test_a_document_that_never_holds_still_fails_its_item(local, monkeypatch):
    original = MemoryStore.edit_fields

    def edit_fields(self, edits):
        edit(local, 1, box={"w": 1, "h": local.query_one({"k": 1})["box"]["h"] + 1})
        return original(self, edits)

    edit(local, 1, box={"w": 1, "h": 0})
    monkeypatch.setattr(MemoryStore, "edit_fields", edit_fields)
    report = enricher(local, reads=["name", "box.w"]).run()
    assert (report.ok, report.built) == (False, 1)
    assert "changed each time" in report.failures[0].error


def test_a_document_that_leaves_the_query_loses_only_our_values(products):
    def describe(product):
        return {"slug": product["name"].lower(), "size": len(product["name"])}

    builder = enricher(products, describe, writes=["slug", "size"], query={"custom": None})
    builder.run()
    edit(products, 1, name="Green")
    builder.run()
    edit(products, 1, custom=True, slug="tea")  # This was the enricher's value, but is no longer.
    products.remove_docs({"k": 2})
    assert builder.run().deleted == 2
    assert held(products) == {1: {"name": "Green", "stock": 5, "slug": "tea", "custom": True}}


def test_orphans_can_keep_their_fields(local):
    builder = enricher(local, query={"stock": {"$gt": 0}}, delete_orphans=False)
    builder.run()
    edit(local, 1, stock=0, name="Gone")
    assert builder.run().orphans == 1
    assert held(local)[1]["slug"] == "tea"
    edit(local, 1, stock=1)
    builder.run()
    assert held(local)[1]["slug"] == "gone"


def test_a_field_that_is_left_out_is_removed_and_none_is_stored(local):
    def label(product):
        return {"state": "failed", "error": None} if product["stock"] else {}

    builder = enricher(local, label, ["stock"], ["state", "error"])
    assert builder.run().built == 2
    assert held(local)[1] == {"name": "Tea", "stock": 5, "state": "failed", "error": None}
    assert builder.run().built == 0
    edit(local, 1, stock=0)
    assert builder.run().ok
    assert held(local)[1] == {"name": "Tea", "stock": 0}
    edit(local, 1, state="typed by hand")
    assert builder.run().built == 1
    assert held(local)[1] == {"name": "Tea", "stock": 0}


def test_a_skipped_document_loses_the_fields(local):
    builder = enricher(
        local, lambda each: slugify(each) if each["stock"] else SKIP, ["name", "stock"]
    )
    builder.run()
    assert local.distinct("slug") == ["tea"]
    edit(local, 1, stock=0)
    builder.run()
    assert local.distinct("slug") == []
    assert builder.plan().to_build == 0
    assert verify(builder).differing == 0


def test_a_failure_leaves_the_document_as_it_is(products):
    builder = enricher(products)
    builder.run()
    edit(products, 1, name=None)
    products.update({"k": 3})
    before = held(products)
    assert builder.run().failed == 2
    assert held(products) == before
    assert [failure.key for failure in builder.failures()] == [1, 3]
    edit(products, 1, name="Tea")
    products.remove_docs({"k": 3})
    assert builder.run().ok
    assert not list(builder.failures())


def test_a_field_outside_writes_fails_the_item(local):
    report = enricher(local, lambda product: {"slug": "x", "stock": 0}).run()
    assert "returned 'stock', which is not in writes=['slug']" in report.failures[0].error
    assert held(local)[1] == {"name": "Tea", "stock": 5}


def test_a_value_that_the_store_refuses_fails_only_its_item(products):
    class Product(BaseModel, extra="allow"):
        slug: str = Field(max_length=5)

    products.update([{"k": key, "name": name} for key, name in [(3, "TEA"), (4, "Marmalade")]])
    products.update([each | {"slug": str(each["k"])} for each in products.query()])
    products.ensure_index("slug", unique=True)
    products.validator = Product
    builder = enricher(products)
    report = builder.run(take_over=True)
    assert (report.built, report.failed) == (2, 2)
    assert len({"1", "3"} & set(products.distinct("slug"))) == 1
    assert not any("delete one" in failure.error for failure in report.failures)
    assert builder.run().failed == 2


def test_a_field_that_cannot_be_removed_stops_the_run(mongo, mongod, database):
    products = filled(mongo("products", key="k"))
    builder = enricher(products, query={"stock": 5})
    builder.run()
    with mongod.client() as client:
        rule = {"slug": {"$exists": True}}
        client[database].command("collMod", "products", validator=rule, validationLevel="moderate")
    edit(products, 1, stock=4)
    with pytest.raises(StoreError, match=r"refuses to lose slug from 1.*delete_orphans=False"):
        builder.run()


def test_documents_that_share_a_key_fail(mongo, mongod, database):
    with mongod.client() as client:
        client[database].products.insert_many([{"k": k, "name": "Tea"} for k in (1, 1, 2)])
    products = mongo("products", key="k")
    report = enricher(products).run()
    assert "several documents" in report.failures[0].error
    assert products.distinct("k", {"slug": "tea"}) == [2]


@pytest.mark.parametrize("key", ["_id", "codes.sku"])
def test_the_collection_gets_no_index_whatever_its_key(mongo, mongod, database, key):
    with mongod.client() as client, tiny_limits(3):
        collection = client[database].products
        collection.insert_many({"codes": {"sku": n}, "name": f"P{n}", "n": n} for n in range(60))
        builder = enricher(mongo("products", key=key), query={"n": {"$gte": 0}})
        assert builder.run().built == 60
        collection.update_many({"n": {"$lt": 50}}, {"$set": {"n": -1}})
        assert builder.run().deleted == 50
        assert sorted(collection.distinct("slug")) == [f"p{n}" for n in range(50, 60)]
        assert list(collection.index_information()) == ["_id_"]


def test_batches_and_lookups(make, products):
    def label(batch, brand):
        return [{"label": f"{b['title']} {p['name']}"} for p, b in zip(batch, brand, strict=True)]

    brands = make("brands", key="k")
    brands.update([{"k": "a", "title": "Acme"}, {"k": "b", "title": "Best"}])
    edit(products, 1, brand_id="a")
    edit(products, 2, brand_id="b")
    lookups = {"brand": Lookup(brands, on="brand_id")}
    builder = EnrichBuilder.from_batch_function(
        label, products, reads=["name"], writes=["label"], lookups=lookups
    )
    assert builder.run().calls == 1
    assert builder.run().built == 0
    edit(brands, "a", title="Apex")
    assert builder.plan().samples == {"look-up changed": [1]}
    builder.run()
    assert products.distinct("label") == ["Apex Tea", "Best Jam"]


def test_a_lookup_into_the_same_collection(local):
    def path(product, parent):
        return {"path": [each["name"] for each in (parent, product) if each]}

    edit(local, 2, parent_id=1)
    lookups = {"parent": Lookup(local, on="parent_id", projection=["name"])}
    builder = enricher(local, path, writes=["path"], lookups=lookups)
    builder.run()
    assert builder.run().built == 0
    edit(local, 1, name="Food")
    builder.run()
    assert held(local)[2]["path"] == ["Food", "Jam"]


def test_results_can_be_kept_and_can_expire(local):
    enricher(local, version=1).run()
    assert enricher(local, version=2).run(keep_results=True).kept == 2
    assert enricher(local, version=2).run().built == 0
    assert local.distinct("slug") == ["jam", "tea"]

    def expires(product, result):
        return None if result["slug"] == "tea" else datetime.now(UTC)

    assert enricher(local, expires=expires).run().built == 2
    assert enricher(local, expires=expires).plan().samples == {"expired": [2]}


def test_verify_compares_the_values_in_the_documents(products):
    builder = enricher(products)
    builder.run()
    assert (verify(builder).compared, verify(builder).differing) == (2, 0)
    edit(products, 1, slug="wrong")
    before = held(products)
    [difference] = verify(builder).differences
    [change] = difference.fields
    assert (difference.key, change.path, change.stored, change.built) == (1, "slug", "wrong", "tea")
    assert held(products) == before


def test_a_subclass_can_be_driven_by_hand(local):
    class Slugs(EnrichBuilder):
        def unary_function(self, product):
            return slugify(product)

    builder = Slugs(local, reads=["name"], writes=["slug"])
    builder.connect()
    builder.update_targets([builder.process_item(item) for item in builder.get_items()])
    assert local.distinct("slug") == ["jam", "tea"]
    assert builder.run().built == 0


@pytest.mark.usefixtures("needs_mongod")
def test_a_lost_connection_costs_nothing(tmp_path):
    cut = {"failCommands": ["update"], "closeConnection": True, "namespace": "shop.products"}
    with (
        ReplicaSet(tmp_path, *FAIL_POINTS) as cluster,
        MongoStore("shop", "products", uri=cluster.uri, key="k") as products,
    ):
        filled(products)
        with fail_point(cluster.primary(), "failCommand", {"times": 1}, **cut):
            assert enricher(products).run().built == 2
        assert products.distinct("slug") == ["jam", "tea"]
