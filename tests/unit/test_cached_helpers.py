"""`@cached`: a helper's calls are repeated when it changes, and only then."""

import asyncio
import dataclasses
import enum
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import numpy
import pydantic
import pytest
from bson import ObjectId

from prefect_builders import ConfigurationError, GroupBuilder, MapBuilder, RetryLater, cached
from prefect_builders.engine.template import needless_rebuilds
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import column, docs, edit

SHOP = """
import dataclasses
import functools
from pathlib import Path

from prefect_builders import MapBuilder, cached

FOLDER = Path(".")
MODEL = "small"
STYLE = None
STATS = {"summaries": 0, "embeddings": 0}


@dataclasses.dataclass
class Product:
    group: int

    def title(self):
        return f"product {self.group}"


@functools.cache
def prompt():
    return (FOLDER / "prompt.txt").read_text()


@cached
def embed(text):
    STATS["embeddings"] += 1
    return (MODEL, len(text), (FOLDER / "weights.txt").read_text())


class Describe(MapBuilder):
    def __init__(self, source, target, language="en", unit="cm", **options):
        self.language = language
        self.unit = unit
        super().__init__(source, target, **options)

    def connect(self):
        global STYLE
        super().connect()
        region = "north"
        self.client = {"region": region}
        self.other_client = {"region": "east"}
        STYLE = "brief"

    def tidy(self, text):
        return text.strip()

    @cached
    def summarise(self, product):
        STATS["summaries"] += 1
        return self.tidy(f"{prompt()} {product.title()} {self.language} {self.client} {STYLE}")

    def unary_function(self, item):
        summary = self.summarise(Product(item["g"]))
        return {"summary": summary, "vector": embed(str(item["g"])), "unit": self.unit}
"""


@pytest.fixture
def pair():
    source = MemoryStore(key="k")
    source.update(docs(10))
    return source, MemoryStore(key="k")


class Shop:
    """Loads `SHOP` afresh for each run, as a new process would."""

    def __init__(self, folder, stores, monkeypatch):
        self.folder = folder
        self.stores = stores
        self.monkeypatch = monkeypatch
        self.text = SHOP
        self.loads = 0
        (folder / "prompt.txt").write_text("Sum up")
        (folder / "weights.txt").write_text("1")

    def edit(self, old, new):
        assert old in self.text
        self.text = self.text.replace(old, new, 1)

    def load(self):
        self.loads += 1
        path = self.folder / f"shop_{self.loads}.py"
        path.write_text(self.text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        self.monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    def run(self, **options):
        """Return the calls of each helper, having compared the target with a clean build."""
        module = self.load()
        report = module.Describe(*self.stores).run(**options)
        assert report.ok
        assert report.calls == sum(module.STATS.values())
        if not options:
            clean = self.load().Describe(self.stores[0], MemoryStore(key="k"))
            clean.run()
            for field in ("summary", "vector", "unit"):
                assert column(self.stores[1], field) == column(clean.target, field)
        return tuple(module.STATS.values())


@pytest.fixture
def shop(tmp_path, pair, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = Shop(tmp_path, pair, monkeypatch)
    assert shop.run() == (2, 2)
    return shop


@pytest.mark.parametrize(
    ("old", "new", "calls"),
    [
        ('"summary": summary', '"summary": summary.upper()', (0, 0)),
        ('unit="cm"', 'unit="mm"', (0, 0)),
        ('"east"', '"west"', (0, 0)),
        ('"small"', '"large"', (0, 2)),
        ("len(text)", "len(text) + 1", (0, 2)),
        ('language="en"', 'language="fr"', (2, 0)),
        ("text.strip()", "text.lower()", (2, 0)),
        ('f"product ', 'f"article ', (2, 0)),
        ('"north"', '"south"', (2, 0)),
        ('"brief"', '"long"', (2, 0)),
    ],
)
def test_an_edit_repeats_the_calls_of_the_helpers_that_it_can_affect(shop, old, new, calls):
    shop.edit(old, new)
    assert shop.run() == calls
    shop.edit(new, old)
    assert shop.run() == (0, 0)


def test_a_file_counts_for_the_helper_that_reads_it_even_after_a_run_without_calls(shop):
    (shop.folder / "weights.txt").write_text("22")
    assert shop.run() == (0, 2)
    (shop.folder / "prompt.txt").write_text("Shorten")
    assert shop.run() == (2, 0)
    (shop.folder / "weights.txt").write_text("333")
    assert shop.run() == (0, 2)


def test_a_version_stands_in_for_the_helpers_code(shop):
    shop.edit("@cached\ndef embed", "VERSION = 1\n@cached(version=VERSION)\ndef embed")
    assert shop.run() == (0, 2)
    shop.edit("len(text)", "0 + len(text)")
    assert shop.run() == (0, 0)
    shop.edit("VERSION = 1", "VERSION = 2")
    assert shop.run() == (0, 2)
    assert shop.run(full=True) == (2, 2)


def test_many_calls_are_repeated_only_after_asking_and_kept_results_stay_cached(shop, monkeypatch):
    monkeypatch.setattr(needless_rebuilds, "CALLS_WITHOUT_ASKING", 1)
    shop.edit('"summary": summary', '"summary": summary.upper()')
    assert shop.run() == (0, 0)
    shop.edit("len(text)", "0 + len(text)")
    with pytest.raises(ConfigurationError, match="would repeat 2 calls of embed,"):
        shop.run()
    assert shop.run(keep_results=True) == (0, 0)
    edit(shop.stores[0], 3, a=100)
    assert shop.run() == (0, 0)


def test_running_one_builder_again_in_one_process_pays_nothing(shop):
    builder = shop.load().Describe(*shop.stores)
    for number in range(3):
        edit(shop.stores[0], number, a=100)
        report = builder.run()
        assert (report.built, report.calls, report.saved) == (1, 0, 2)


def test_a_store_that_the_helper_reads_counts(pair):
    rates = MemoryStore(key="g")
    rates.update([{"g": 0, "rate": 1}, {"g": 1, "rate": 2}])

    @cached
    def rate(group):
        return rates.query_one({"g": group})["rate"]

    builder = MapBuilder.from_function(lambda item: {"rate": rate(item["g"])}, *pair)
    assert builder.run().calls == 2
    rates.update({"g": 1, "rate": 5})
    builder.run()
    assert set(column(pair[1], "rate").values()) == {1, 5}


@cached
def double(number):
    return 2 * number


@cached
async def double_slowly(number):
    await asyncio.sleep(0.01)
    return double(number)


async def in_async_function(item):
    first, second = await asyncio.gather(double_slowly(item["g"]), double_slowly(number=item["g"]))
    return {"b": (first + second) // 2}


def in_own_threads(item):
    with ThreadPoolExecutor(2) as threads:
        return {"b": max(threads.map(double, [item["g"]] * 2))}


@pytest.mark.parametrize(
    ("function", "options", "calls", "saved"),
    [
        (in_async_function, {"concurrency": 8}, 4, 18),
        (in_own_threads, {}, 2, 18),
        (lambda item: {"b": double(item["g"])}, {"concurrency": 4}, 2, 8),
        (lambda item: {"b": double(item["g"])}, {"cache_on": ["g"]}, 2, 8),
    ],
)
def test_equal_calls_that_overlap_are_made_once(any_store, function, options, calls, saved):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs(10))
    builder = MapBuilder.from_function(function, source, target, **options)
    report = builder.run()
    assert (report.built, report.calls, report.saved) == (10, calls, saved)
    assert column(target, "b") == {k: 2 * (k % 2) for k in range(10)}
    assert builder.prune_cache() == 0
    target.remove_docs({})
    assert builder.run().calls == 0


def test_outside_a_run_it_is_a_plain_call():
    assert double([object()])[0] is not None
    assert asyncio.run(double_slowly(2)) == 4


def test_any_template_may_use_a_helper(pair):
    builder = GroupBuilder.from_function(
        lambda items: {"b": double(len(items))}, *pair, grouping_properties=["g"]
    )
    report = builder.run()
    assert (report.built, report.calls, report.saved) == (2, 1, 1)


def test_both_phases_of_a_map_reduce_may_use_a_helper(pair):
    def total(key, values):
        return {"total": double(sum(values))}

    report = MapReduceBuilder(*pair, [lambda item: [("all", double(item["g"]))]], total).run()
    assert (report.calls, report.saved, column(pair[1], "total")) == (3, 8, {"all": 20})


def test_the_helpers_calls_keep_to_the_rate(pair):
    def many(item):
        return {"b": [double(10 * item["k"] + n) for n in range(4)]}

    report = MapBuilder.from_function(many, *pair, rate_limit=100, concurrency=5).run()
    assert report.calls == 40
    assert report.seconds > 39 / 100


def test_a_later_step_that_fails_or_waits_repeats_no_call(pair):
    errors = [RetryLater(0), ValueError("later step")]

    def function(item):
        result = double(item["k"])
        if errors:
            raise errors.pop()
        return {"b": result}

    builder = MapBuilder.from_function(function, *pair, untracked=["errors"])
    first, second = builder.run(), builder.run()
    assert (first.failed, first.calls, second.built, second.calls) == (1, 10, 1, 0)


class Size(enum.Enum):
    LARGE = "L"


class Point(NamedTuple):
    x: float


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    corner: Point


class Answer(pydantic.BaseModel):
    size: Size
    boxes: list[Box]


VALUES = [
    *(1, 1.0, True, "1", b"1", None, [1], (1,), {1}, {1: 2}, {"1": 2}, 10**30, "\ud800"),
    *(date(2030, 1, 1), datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC), timedelta(1)),
    *(Decimal("1.0"), ObjectId(b"123456789012"), numpy.float32(1), numpy.ones((2, 2), "int8")),
    Answer(size=Size.LARGE, boxes=[Box(Point(1.0))]),
]


def test_arguments_are_told_apart_and_results_keep_their_types():
    @cached
    def same(value):
        return value

    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update([{"k": k} for k in range(len(VALUES))])
    builder = MapBuilder.from_function(lambda d: {"r": repr(same(VALUES[d["k"]]))}, source, target)
    for calls in (len(VALUES), 0):
        target.remove_docs({})
        assert builder.run().calls == calls
        assert column(target, "r") == dict(enumerate(map(repr, VALUES)))


def test_what_is_not_data_fails_with_the_remedy(pair):
    @cached(untracked=["client"])
    def ask(client, question):
        return iter([]) if question else "fine"

    report = MapBuilder.from_function(lambda d: {"a": ask(sys, d["g"])}, *pair, name="a").run()
    assert (report.built, report.failed) == (5, 5)
    assert "its result holds a list_iterator" in report.failures[0].error
    report = MapBuilder.from_function(lambda d: {"a": ask(sys, sys)}, *pair, name="a").run()
    assert (report.calls, report.failed) == (0, 10)
    assert "'question' holds a module" in report.failures[0].error


def test_helpers_that_cannot_be_told_apart_are_not_mixed_up(pair, caplog):
    def times(factor):
        return cached(lambda number: number * factor)

    twice, thrice = times(2), times(3)
    MapBuilder.from_function(lambda d: {"a": twice(1) + times(5)(1)}, *pair, name="a").run()
    assert set(column(pair[1], "a").values()) == {7}
    assert caplog.text.count("is not cached, because it was made while the builder ran") == 1
    with pytest.raises(ConfigurationError, match="two @cached helpers"):
        MapBuilder.from_function(lambda d: {"a": twice(1) + thrice(1)}, *pair, name="a").run()


def test_a_helper_that_reads_the_clock_is_refused_even_with_expires(pair):
    @cached
    def age(year):
        return datetime.now(UTC).year - year

    builder = MapBuilder.from_function(lambda d: {"a": age(d["g"])}, *pair, expires=timedelta(1))
    with pytest.raises(ConfigurationError, match="is @cached and reads the clock"):
        builder.run()


def test_with_expires_a_helper_must_say_that_its_answers_last(pair):
    @cached
    def ask(group):  # stands in for a service whose answers may change
        return group

    @cached(untracked=["clock"])
    def ask_once(group):
        return group

    def builder(helper):
        return MapBuilder.from_function(
            lambda d: {"a": helper(d["g"])}, *pair, expires=lambda item, result: datetime.min
        )

    with pytest.raises(ConfigurationError, match="is @cached, so its own never do"):
        builder(ask).run()
    lasting = builder(ask_once)
    lasting.run()
    report = lasting.run()
    assert (report.built, report.calls) == (10, 0)


@pytest.mark.parametrize(
    ("decorate", "error"),
    [
        (lambda: cached(2), "goes on a function"),
        (lambda: cached(len), "goes on a function"),
        (lambda: cached(double), "@cached twice"),
        (lambda: cached(lambda: (yield)), "cannot yield"),
        (lambda: cached(untracked="client"), "must list names"),
        (lambda: cached(version=[1]), "text or a number"),
    ],
)
def test_misuse_is_refused_at_once(decorate, error):
    with pytest.raises(ConfigurationError, match=error):
        decorate()


def doubled(item):
    return {"b": double(item["g"])}


def each_doubled(items):
    return list(map(doubled, items))


def with_both_caches(pair, is_batched):
    if is_batched:
        return MapBuilder.from_batch_function(each_doubled, *pair, cache_on=["g"], batch_size=10)
    return MapBuilder.from_function(doubled, *pair, cache_on=["g"])


def helper_results(target):
    return target.sibling("_cache", "entry").count({"helper": {"$exists": True}})


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("event", ["rebuilt from the cache", "deleted", "given another input"])
def test_pruning_keeps_a_helper_result_while_an_item_shares_its_input(pair, is_batched, event):
    source, _ = pair
    builder = with_both_caches(pair, is_batched)
    assert builder.run(chunks=1).calls == 2
    if event == "rebuilt from the cache":
        edit(source, 0, a=50)
    elif event == "deleted":
        source.remove_docs({"k": 0})
    else:
        edit(source, 0, g=1)
    assert builder.run().calls == 0
    assert builder.prune_cache() == 0
    builder.version = "edited"
    assert builder.run().calls == 0


@pytest.mark.parametrize(("is_batched", "left"), [(False, 1), (True, 0)])
def test_pruning_drops_a_helper_result_once_no_item_has_its_input(pair, is_batched, left):
    source, target = pair
    builder = with_both_caches(pair, is_batched)
    builder.run(chunks=1)
    source.remove_docs({"g": 1})
    builder.run()
    builder.prune_cache()
    assert helper_results(target) == left
