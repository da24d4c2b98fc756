"""Every path of a build reads and writes with the store's codec options."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from bson import Binary, Decimal128, ObjectId
from bson.binary import UuidRepresentation
from bson.codec_options import TypeCodec, TypeDecoder, TypeRegistry

from prefect_builders import CopyBuilder, FlatMapBuilder, GroupBuilder, Lookup, MapBuilder
from prefect_builders.builders import Options
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.local import run_locally
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MongoStore
from tests.support.shop import DAY, THEN, column

LEGACY = {"uuidRepresentation": "csharpLegacy"}
TOKYO = {"tz_aware": True, "tzinfo": timezone(timedelta(hours=9))}
# The first bytes are reversed when stored, so the server's order is not that of the UUIDs.
IDS = [UUID(bytes=bytes([n, 0, 0, 9 - n]) + bytes(12)) for n in range(6)]
LATE = datetime(2024, 3, 1, 20, tzinfo=UTC)  # 2 March in Tokyo


@dataclass(frozen=True)
class Money:
    amount: Decimal


class MoneyCodec(TypeCodec):
    python_type, bson_type = Money, Decimal128

    def transform_python(self, value):
        return Decimal128(value.amount)

    def transform_bson(self, value):
        return Money(value.to_decimal())


MONEY = {"type_registry": TypeRegistry([MoneyCodec()])}
EVERYTHING = LEGACY | TOKYO | MONEY


def sales():
    return [
        {"_id": id, "k": id, "shop": IDS[n % 2], "at": LATE, "price": Money(Decimal(n))}
        | {"last_updated": THEN}
        for n, id in enumerate(IDS)
    ]


def seen(sale):
    """It fails or differs unless it gets the values that the source's `query` gives."""
    return {"seen": f"{sale['shop'].hex} {sale['at'].day} {sale['price'].amount}", "id": sale["k"]}


def with_shop(sale, shop):
    return seen(sale) | {"opened": shop["at"].day, "fee": shop["price"]}


class Shops(GroupBuilder):
    def unary_function(self, items):
        return {"all": [seen(item) for item in items]}


def emit(sale):
    yield sale["shop"], sale


def reduce(shop, values):
    return {"hex": shop.hex, "all": [seen(value) for value in values]}


def make(kind, source, target, **options):
    if kind == "group":
        return Shops(source, target, ["shop"], **options)
    if kind == "map-reduce":
        return MapReduceBuilder(source, target, [emit], reduce, **options)
    if kind == "flat map":
        return FlatMapBuilder.from_function(lambda sale: [seen(sale)], source, target, **options)
    if kind == "look-up":
        options["lookups"] = {"shop": Lookup(source, on="shop")}
    if kind.endswith("cache"):
        options["cache_on"] = ["k", "shop", "at", "price"]
    if kind == "look-up and cache":
        options["lookups"] = {"shop": Lookup(source, on="shop")}
    function = with_shop if "look-up" in kind else seen
    return MapBuilder.from_function(function, source, target, **options)


def results(target):
    found = [each for doc in target.query() for each in doc.get("all", [doc])]
    return sorted((each["id"], each["seen"]) for each in found)


def expected(source):
    return sorted((sale["k"], seen(sale)["seen"]) for sale in source.query())


KINDS = ["map", "cache", "look-up", "look-up and cache", "group", "flat map", "map-reduce"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("server", "target_options"),
    [("mongo", EVERYTHING), ("replicated", EVERYTHING), ("replicated", MONEY)],
)
def test_a_build_follows_its_source(request, server, target_options, kind):
    store = request.getfixturevalue(server)
    source = store("source", key="k", mongoclient_kwargs=EVERYTHING)
    target = store("target", key="k", mongoclient_kwargs=target_options)
    source._collection.insert_many(sales())
    builder = make(kind, source, target)

    def run():
        report = builder.run()
        assert report.ok, report.failures
        assert results(target) == expected(source)
        assert builder.run().built == 0
        assert verify(builder).differences == []

    run()
    assert all(" 2 " in text for _, text in results(target))
    if "look-up" in kind:
        assert set(column(target, "opened").values()) == {2}
    source.update(sales()[3] | {"price": Money(Decimal(50)), "last_updated": THEN + DAY})
    source.remove_docs({"k": IDS[4]})
    run()


def test_the_target_holds_its_own_representation(mongo):
    source, target = (mongo(name, key="k", mongoclient_kwargs=LEGACY) for name in ("a", "b"))
    standard = Binary.from_uuid(IDS[2])  # as in a collection that is half migrated
    source.update(
        [{"k": 1, "v": IDS[1]}, {"k": IDS[1], "v": IDS[1]}, {"k": standard, "v": standard}]
    )
    builder = CopyBuilder(source, target, delete_orphans=False)
    assert builder.run().built == 3
    source.remove_docs({"k": IDS[1]})
    assert builder.run().orphans == 1  # which writes the document again
    legacy = Binary.from_uuid(IDS[1], UuidRepresentation.CSHARP_LEGACY)
    assert column(mongo("b", key="k"), "v") == {1: legacy, legacy: legacy, IDS[2]: IDS[2]}


def test_documents_without_a_date_are_grouped_by_a_decoded_value(replicated):
    class DecimalCodec(TypeCodec):
        python_type, bson_type = Decimal, Decimal128
        transform_python = Decimal128
        transform_bson = staticmethod(Decimal128.to_decimal)

    class Count(GroupBuilder):
        def unary_function(self, items):
            return {"n": len(items), "type": type(items[0]["price"]).__name__}

    options = {"type_registry": TypeRegistry([DecimalCodec()])}
    source, target = replicated("a", key="k", mongoclient_kwargs=options), replicated("b", key="k")
    for k, price in enumerate(["1.5", "1.50", "1.500"]):
        source.update({"k": k, "price": Decimal(price)})
        assert Count(source, target, ["price"]).run().ok
        assert [(group["n"], group["type"]) for group in target.query()] == [(k + 1, "Decimal")]

    priced = replicated("a", key="k", mongoclient_kwargs=MONEY)
    doubled = MapBuilder.from_function(
        lambda doc: {"twice": float(2 * doc["price"].amount)}, priced, replicated("c", key="k")
    )
    assert (doubled.run().built, doubled.run().built) == (3, 0)


def test_a_failure_is_kept_under_its_key(mongo):
    source, target = (mongo(name, key="k", mongoclient_kwargs=LEGACY) for name in ("a", "b"))
    source.update([{"k": id, "n": n, "last_updated": THEN} for n, id in enumerate(IDS)])
    builder = MapBuilder.from_function(lambda doc: {"n": 1 / doc["n"]}, source, target)
    builder.run()
    assert [failure.key for failure in builder.failures()] == [IDS[0]]
    source.update({"k": IDS[0], "n": 1, "last_updated": THEN + DAY})
    assert builder.run().ok
    assert (list(builder.failures()), target.count()) == ([], 6)


@pytest.mark.parametrize("given_a_client", [False, True])
def test_workers_have_the_options(mongo, given_a_client):
    source, target = (mongo(name, key="k", mongoclient_kwargs=EVERYTHING) for name in ("a", "b"))
    source._collection.insert_many(sales())
    if given_a_client:
        source, target = (
            MongoStore.from_collection(s._collection, key="k") for s in (source, target)
        )
    assert run_locally(make("look-up and cache", source, target), Options(workers=1)).ok
    assert results(target) == expected(source)


def test_a_change_of_options_rebuilds_and_the_defaults_do_not(mongo, mongod, database):
    def built(source):
        copy = MapBuilder.from_function(
            lambda doc: {"day": doc["at"].day}, source, target, version=1
        )
        return copy.run().built, target.query_one()["day"]

    def with_options(**options):
        return mongo("source", key="k", mongoclient_kwargs=options)

    target = mongo("target", key="k")
    with_options().update({"k": 1, "at": LATE, "last_updated": THEN})
    assert built(with_options()) == (1, 1)
    assert built(with_options(uuidRepresentation="standard", tz_aware=False)) == (0, 1)
    with mongod.client() as client:
        assert built(MongoStore.from_collection(client[database].source, key="k")) == (0, 1)
    assert built(with_options(**TOKYO)) == (1, 2)
    assert built(with_options(tz_aware=True, tzinfo=timezone(timedelta(hours=9)))) == (0, 2)
    assert built(with_options(tz_aware=True, tzinfo=ZoneInfo("Europe/Paris"))) == (1, 1)
    assert built(with_options(tz_aware=True, tzinfo=ZoneInfo("Asia/Tokyo"))) == (1, 2)
    uri = f"mongodb://{mongod.host}:{mongod.port}/{database}?uuidRepresentation=javaLegacy"
    assert built(with_options()) == (1, 1)
    assert built(MongoStore.from_uri(uri, "source", key="k")) == (1, 1)


def test_a_decoder_that_would_mislead_a_builder_is_refused(mongo):
    def decoding(name, kind):
        decoder = type("Decoder", (TypeDecoder,), {"bson_type": kind, "transform_bson": str})
        return mongo(name, key="k", mongoclient_kwargs={"type_registry": TypeRegistry([decoder()])})

    mongo("source", key="k").update({"k": 1, "price": Decimal("1.5")})
    with pytest.raises(StoreConfigurationError, match="decodes ObjectId"):
        CopyBuilder(decoding("source", ObjectId), mongo("target", key="k")).run()
    with pytest.raises(StoreConfigurationError, match="cannot encode it again"):
        CopyBuilder(mongo("source", key="k"), decoding("target", Decimal128)).run()
    CopyBuilder(decoding("source", Decimal128), mongo("target", key="k")).run()
    assert column(mongo("target", key="k"), "price") == {1: "1.5"}
