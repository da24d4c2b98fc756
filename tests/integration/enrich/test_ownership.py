"""Whose fields are whose: refusals, take-overs, and enrichers that share a collection."""

import pytest

from prefect_builders import ConfigurationError, CopyBuilder, EnrichBuilder, Lookup
from prefect_builders.dataflow import Pipeline
from prefect_builders.errors import HeldBack
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.adapters.enriched import claims


@pytest.fixture
def products():
    store = MemoryStore("products", key="k")
    store.update([{"k": 1, "name": "Tea", "lang": "en"}, {"k": 2, "name": "Thé", "lang": "fr"}])
    return store


def edit(store, key, **fields):
    store.update(store.query_one({"k": key}) | fields)


def copier(products, read, *writes, **settings):
    """An enricher that copies one field to others. All of them have the same default name."""

    def copy(product):
        return dict.fromkeys(writes, product[read])

    return EnrichBuilder.from_function(copy, products, [read], writes, **settings)


@pytest.mark.parametrize("value", ["mine", "", [], [None], False])
def test_a_first_run_over_the_applications_values_is_refused(products, value):
    edit(products, 1, slug=None)
    edit(products, 2, slug=value)
    builder = copier(products, "name", "slug")
    with pytest.raises(ConfigurationError, match=r"values of 'slug'.*such as 2\. .*--take-over"):
        builder.run()
    assert products.query_one({"k": 2})["slug"] == value
    assert builder.run(take_over=True).built == 2
    products.update({"k": 3, "name": "Jam", "slug": "copied by the application"})
    assert builder.run().built == 1


def test_a_new_field_and_a_wider_query_are_first_runs_too(products):
    edit(products, 2, slug="mine", title="mine")
    copier(products, "name", "slug", query={"lang": "en"}, name="slugs").run()
    with pytest.raises(ConfigurationError, match=r"'slug'.*such as 2\."):
        copier(products, "name", "slug", name="slugs").run()
    edit(products, 2, slug=None)
    assert copier(products, "name", "slug", name="slugs").run().built == 1
    with pytest.raises(ConfigurationError, match="values of 'title'"):
        copier(products, "name", "slug", "title", name="slugs").run()
    assert copier(products, "name", "slug", "label", name="slugs").run().built == 2


def test_a_field_that_is_taken_out_of_writes_stays_and_is_free(products):
    copier(products, "name", "a", "b", name="first").run()
    copier(products, "name", "b", name="first").run()
    assert products.distinct("a") == ["Tea", "Thé"]
    copier(products, "lang", "a", "c", name="second").run(take_over=True)
    assert copier(products, "name", "b", name="first").run().built == 0


def test_a_rename_rebuilds_nothing(products):
    copier(products, "name", "slug", name="before").run()
    assert copier(products, "name", "slug", name="after").run().built == 0


def test_two_enrichers_cannot_write_one_field(products):
    first = copier(products, "name", "a", "b", name="first")
    second = copier(products, "lang", "b", "c", name="second")
    first.run()
    with pytest.raises(ConfigurationError, match="two enrichers cannot write one field"):
        second.run()
    assert second.run(take_over=True).built == 2
    with pytest.raises(ConfigurationError, match="two enrichers cannot write one field"):
        first.run()
    with pytest.raises(ConfigurationError, match="both write 'b'"):
        Pipeline([first, second]).builders()["second"].run(take_over=True)


def test_an_enricher_cannot_grow_into_anothers_field(products):
    copier(products, "name", "a", "b", name="first").run()
    second = copier(products, "lang", "c", name="second")
    second.run()
    grown = copier(products, "name", "a", "b", "c", name="first")
    with pytest.raises(ConfigurationError, match=r"writes 'c' .* as another enricher does"):
        grown.run()
    grown.run(take_over=True)
    with pytest.raises(ConfigurationError, match="cannot write one field"):
        second.run()


def test_of_two_first_runs_at_once_only_one_gets_the_field(products):
    first, second = (claims.find_claim(products, fields) for fields in (["a", "b"], ["b"]))
    claims.save_claim(products, first, ["a", "b"])
    with pytest.raises(ConfigurationError, match="has just begun to write 'b'"):
        claims.save_claim(products, second, ["b"])


def test_a_templates_target_cannot_be_enriched(products):
    copies = MemoryStore("copies", key="k")
    CopyBuilder(products, copies).run()
    with pytest.raises(ConfigurationError, match="because CopyBuilder builds it"):
        copier(copies, "name", "slug").run(take_over=True)


def test_an_enriched_collection_cannot_become_a_templates_target(products):
    copier(products, "name", "slug").run()
    before = list(products.query())
    others = MemoryStore("others", key="k")
    others.update({"k": "new"})
    with pytest.raises(ConfigurationError, match="because an enricher writes 'slug' there"):
        CopyBuilder(others, products).run(take_over=True)
    assert list(products.query()) == before


def test_a_pipeline_orders_enrichers_by_their_fields(products):
    copies = MemoryStore("copies", key="k")
    pipeline = Pipeline(
        [
            CopyBuilder(products, copies),
            copier(products, "lang", "c", query={"b": "Tea"}, name="third"),
            copier(products, "a", "b", name="second"),
            copier(products, "name", "a", name="first"),
            copier(products, "lang", "z", name="apart"),
        ]
    )
    assert {name: set(needs) for name, needs in pipeline.graph().needs.items()} == {
        "CopyBuilder": {"first", "second", "third", "apart"},
        "third": {"second"},
        "second": {"first"},
        "first": set(),
        "apart": set(),
    }
    pipeline.execute()
    assert [copies.query_one({"k": 1})[field] for field in "abcz"] == ["Tea", "Tea", "en", "en"]
    with pytest.raises(ConfigurationError, match="cycle"):
        Pipeline([copier(products, "a", "b"), copier(products, "b", "a")])


def test_a_failed_check_holds_back_only_the_readers_of_the_fields(products):
    def short(enriched):
        assert [len(product["a"]) for product in enriched.query()] == [2]

    checked = copier(products, "name", "a", query={"lang": "en"}, checks=[short])
    assert checked.run().failed_checks
    assert copier(products, "lang", "z").run().ok
    readers = [copier(products, "a", "b", query={"k": 1}), CopyBuilder(products, MemoryStore())]
    for reader in readers:
        with pytest.raises(HeldBack, match="failed the check short"):
            reader.run()
    edit(products, 1, name="Ok")
    assert checked.run().ok
    assert all(reader.run().ok for reader in readers)


def test_the_function_may_not_query_the_collection(products):
    def rank(product):
        return {"rank": products.count({"rank": {"$exists": True}})}

    with pytest.raises(ConfigurationError, match="which it enriches"):
        EnrichBuilder.from_function(rank, products, ["name"], ["rank"]).run()


class Audited(MemoryStore):
    def update(self, docs, key=None):
        super().update(docs, key)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reads": "name"}, "reads must be a list"),
        ({"writes": []}, "each field to set once"),
        ({"writes": ["$set"]}, "writes: "),
        ({"writes": ["seo.slug"]}, "Write all of 'seo'"),
        ({"writes": ["k"]}, "cannot write 'k'"),
        ({"reads": ["slug.text"]}, "'slug' is in writes and in reads"),
        ({"query": {"$or": [{"slug": None}]}}, "in writes and in the query"),
        ({"query": lambda now: {"$expr": {"$lt": ["$slug.at", now]}}}, "and in the query"),
        ({"query": {"$where": "true"}}, r"the query has \$where"),
        ({"query": {"$expr": {"$bsonSize": "$$ROOT"}}}, r"the query has \$\$ROOT"),
        ({"cache_on": ["lang"]}, "add 'lang' to reads"),
        ({"projection": ["name"]}, "List the fields in reads="),
        ({"shares_target": True}, "takes no shares_target"),
        ({"staged": True}, "takes no staged"),
        ({"source": Audited()}, "a Audited cannot be enriched"),
    ],
)
def test_mistakes_are_named(products, settings, message):
    arguments = {"source": products, "reads": ["name"], "writes": ["slug"]} | settings
    with pytest.raises(ConfigurationError, match=message):
        EnrichBuilder.from_function(dict, **arguments).plan()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "Give it a projection"), ({"projection": ["slug"]}, "in the look-up 'parent'")],
)
def test_a_lookup_may_not_read_the_fields_that_are_written(products, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        copier(products, "name", "slug", lookups={"parent": Lookup(products, "up", **settings)})


def test_a_query_on_other_fields_cannot_be_set_afterwards(products):
    builder = copier(products, "name", "slug")
    builder.query = {"lang": "en"}
    with pytest.raises(ConfigurationError, match="after it was made"):
        builder.run()
