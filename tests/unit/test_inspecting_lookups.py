"""What `status`, `explain` and `verify` say of the look-ups' options, and of `SKIP`."""

from dataclasses import replace

import pytest

from prefect_builders import SKIP, CopyBuilder, Lookup, MapBuilder
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.inspection.explain import explain
from prefect_builders.engine.inspection.status import status_of

TRIED_AGAIN = "its input has changed since it failed, so the next run tries it again"


def view(order, product, category, latest, buyer):
    if product.get("hidden"):
        return SKIP
    return {
        "category": category and category["name"],
        "stars": [review["stars"] for review in latest],
        "buyer": buyer and buyer["name"],
    }


class Shop:
    """Order 1 is for a pen, and order 2 for ink. Both are built."""

    def __init__(self, store):
        names = ("orders", "products", "categories", "reviews", "people", "views")
        stores = [store(name, key="k") for name in names]
        self.orders, self.products, self.categories, self.reviews, self.people, self.views = stores
        self.orders.update([{"k": 1, "sku": "pen", "by": "7"}, {"k": 2, "sku": "ink", "by": "7"}])
        self.products.update([{"k": "pen", "in": 1}, {"k": "ink", "in": 2}])
        self.categories.update({"k": 1, "name": "desk"})
        self.reviews.update([{"k": k, "sku": "pen", "stars": k} for k in range(4)])
        self.people.update([{"k": 7, "name": "Ann"}, {"k": 8, "name": "Bob"}])
        self.lookups = {
            "product": Lookup(self.products, on="sku"),
            "category": Lookup(self.categories, on="in", via="product"),
            "latest": Lookup(self.reviews, "sku", to="sku", many=True, sort={"k": -1}, limit=2),
            "buyer": Lookup(self.people, on="by", convert=int, required=True),
        }
        assert self.builder.run().built == 2

    @property
    def builder(self):
        return MapBuilder.from_function(view, self.orders, self.views, lookups=self.lookups)

    def verdicts(self):
        """What `status` finds, and the keys that `verify` lists."""
        differences = verify(self.builder).differences
        return status_of(self.builder).problems, sorted({each.key for each in differences})

    def explained(self, key):
        [found] = explain({"views": self.builder}, [key])
        return found


@pytest.fixture
def shop(sqlite):
    return Shop(sqlite)


def test_an_edit_two_steps_away_is_seen_and_named(shop):
    shop.categories.update({"k": 1, "name": "office"})
    assert shop.verdicts() == (["1 stale"], [1])
    found = shop.explained(1)
    assert (found.state, found.reasons) == ("stale", ["the look-up 'category' has another answer"])
    assert found.lookups["category"]["name"] == "office"
    shop.builder.run()
    assert shop.verdicts() == ([], [])


def test_only_an_edit_within_the_limit_counts(shop):
    shop.reviews.update({"k": 0, "sku": "pen", "stars": 9})
    assert shop.verdicts() == ([], [])
    assert shop.explained(1).state == "up to date"
    shop.reviews.remove_docs({"k": 3})
    assert shop.verdicts() == (["1 stale"], [1])
    assert [review["k"] for review in shop.explained(1).lookups["latest"]] == [2, 1]


@pytest.mark.parametrize(
    ("name", "option", "keys"),
    [
        ("latest", {"limit": 3}, [1]),
        ("latest", {"sort": {"k": 1}}, [1]),
        ("category", {"required": True}, [2]),
        ("buyer", {"convert": lambda text: int(text) + 1}, [1, 2]),
    ],
)
def test_another_option_is_a_change_in_the_builder(shop, name, option, keys):
    shop.lookups[name] = replace(shop.lookups[name], **option)
    assert shop.verdicts() == (["2 stale"], keys)
    in_builder, in_answer, *_ = shop.explained(keys[0]).reasons
    assert in_builder.startswith("changed in the builder: parameter lookups")
    assert in_answer == f"the look-up {name!r} has another answer"


@pytest.mark.parametrize(
    ("by", "words"), [("9", "is required, and finds no"), ("nine", "cannot convert")]
)
def test_a_bad_reference_is_named_before_and_after_its_item_fails(shop, by, words):
    shop.orders.update({"k": 1, "sku": "pen", "by": by})
    assert shop.verdicts() == (["1 stale"], [1])
    assert words in verify(shop.builder).differences[0].error
    assert words in shop.explained(1).reasons[-1]
    shop.builder.run()
    assert shop.verdicts() == (["1 failed"], [1])
    found = shop.explained(1)
    assert (found.state, [words in reason for reason in found.reasons].count(True)) == ("failed", 1)
    assert TRIED_AGAIN not in found.reasons


def test_a_required_match_that_has_come_back_is_noticed(shop):
    shop.people.remove_docs({"k": 7})
    assert shop.builder.run().failed == 2
    shop.people.update({"k": 7, "name": "Ann"})
    assert shop.verdicts() == (["2 stale"], [])
    assert TRIED_AGAIN in shop.explained(1).reasons
    shop.builder.run()
    assert shop.verdicts() == ([], [])


def test_an_item_is_skipped_and_comes_back_by_its_answer(shop):
    for product in ({"k": "ink", "hidden": True}, {"k": "ink"}):
        shop.products.update(product)
        assert shop.verdicts() == (["1 stale"], [2])
        assert shop.explained(2).reasons[0] == "the look-up 'product' has another answer"
        shop.builder.run()
        assert shop.verdicts() == ([], [])
        found = shop.explained(2)
        assert (found.state, bool(found.target)) == ("up to date", "hidden" not in product)


def test_a_skipped_item_has_no_document_to_keep_or_to_move(shop):
    shop.products.update({"k": "ink", "hidden": True})
    shop.builder.run()
    shop.orders.update({"k": 2, "sku": "ink", "by": "9"})
    shop.builder.run()
    assert "the target keeps its last good document" not in shop.explained(2).reasons
    shop.orders.remove_docs({"k": 2})
    assert shop.explained(2).reasons[-1].endswith("the next run only forgets it")
    assert shop.verdicts() == ([], [])


def test_explain_follows_a_second_step_to_the_builder_of_its_store(shop, sqlite):
    drafts, categories = sqlite("drafts", key="k"), sqlite("published", key="k")
    drafts.update({"k": 2, "name": "ink"})
    publishing = CopyBuilder(drafts, categories)
    publishing.run()
    shop.lookups["category"] = Lookup(categories, on="in", via="product")
    shop.orders.update({"k": 3, "sku": "ink", "by": "8"})
    shop.builder.run()
    drafts.update({"k": 2, "name": "inks"})
    order, category = explain({"categories": publishing, "views": shop.builder}, [3])
    assert (order.state, order.reasons[-1]) == ("waiting", "it waits on categories 2")
    assert (category.key, category.state) == (2, "stale")
