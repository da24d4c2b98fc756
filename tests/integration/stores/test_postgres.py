"""`PostgresSink` and `PostgresSource` on a real server."""

import json
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal
from uuid import UUID

import pytest
from bson import ObjectId
from psycopg.rows import dict_row
from pydantic import BaseModel

from prefect_builders import CopyBuilder, GroupBuilder, Lookup, MapBuilder, limits
from prefect_builders.dataflow import Pipeline
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.errors import ConfigurationError, StoreUnavailable
from prefect_builders.stores import EnvSecret, MemoryStore, PostgresSink, PostgresSource
from prefect_builders.testing import SinkContract, SourceContract
from tests.support.command import command
from tests.support.erasing import check_erasure


def rows(postgres, query="SELECT * FROM items ORDER BY 1"):
    return postgres.cursor(row_factory=dict_row).execute(query).fetchall()


def memory(*documents, key="id"):
    store = MemoryStore(key=key)
    store.update(documents)
    return store


def drift(builder):
    try:
        return {each.key: each.kind for each in verify(builder).differences}
    finally:
        builder.finalize()


@pytest.fixture
def table(postgres, sqlite):
    """Makes a table `items` with these columns, and returns a sink for it."""

    def make(columns, **options):
        postgres.execute(f"CREATE TABLE items ({columns})")
        return PostgresSink(postgres.uri, "items", state=sqlite("state"), **options)

    return make


class TestSink(SinkContract):
    @pytest.fixture
    def sink(self, postgres, table):
        self.postgres = postgres
        return table("id text PRIMARY KEY, text text")

    def read(self, sink):
        return rows(self.postgres)


class TestSource(SourceContract):
    @pytest.fixture(params=["items", "select * from items where text like '%' -- all\n;"])
    def source(self, postgres, request):
        self.postgres = postgres
        postgres.execute("CREATE TABLE items (id text PRIMARY KEY, text text)")
        return PostgresSource(postgres.uri, request.param)

    def write(self, source, document):
        self.remove(source, document["id"])
        self.postgres.execute("INSERT INTO items VALUES (%(id)s, %(text)s)", document)

    def remove(self, source, key):
        self.postgres.execute("DELETE FROM items WHERE id = %s", [key])


class Product(BaseModel):
    id: str
    kind: Literal["a", "b"]
    price: Decimal
    weight: float | None
    at: datetime
    day: date
    serial: UUID
    photo: bytes
    details: dict
    embedding: list[float]
    note: str = ""


def test_a_model_makes_the_table_and_its_values_come_back_through_a_source(postgres, sqlite):
    product = {
        "id": ObjectId("65a100000000000000000001"),
        "kind": "a",
        "price": Decimal("1.10"),
        "weight": float("inf"),
        "at": datetime(2024, 1, 2, 3, tzinfo=UTC),
        "day": date(2024, 1, 2),
        "serial": UUID(int=7),
        "photo": b"\x00\xff",
        "details": {"sizes": [1, None], "it's": '"é"'},
        "embedding": [0.1, 2.0],
    }
    postgres.execute(f"ALTER DATABASE {postgres.info.dbname} SET timezone = 'Asia/Tokyo'")
    types = {"embedding": "vector(2)"}
    sink = PostgresSink(postgres.uri, "items", state=sqlite("s"), model=Product, column_types=types)
    builder = CopyBuilder(memory(product), sink)
    builder.plan()
    assert rows(postgres, "SELECT to_regclass('items') AS t") == [{"t": None}]
    assert builder.run().ok
    as_held = {"id": str(product["id"]), "embedding": "[0.1,2]", "note": None}
    assert rows(postgres) == [product | as_held]
    assert rows(
        postgres, "SELECT details->'sizes'->0 AS a, embedding <-> '[0.1,1]' AS b FROM items"
    ) == [{"a": 1, "b": 1}]
    assert drift(builder) == {}

    copy = MemoryStore(key="id")
    CopyBuilder(PostgresSource(postgres.uri, "items"), copy).run()
    [copied] = copy.query()
    assert (copied["embedding"], copied["at"]) == ([0.1, 2.0], datetime(2024, 1, 2, 3))
    assert copied["price"].to_decimal() == product["price"]

    postgres.execute("DROP TABLE items")
    assert builder.run().ok
    assert rows(postgres) == [product | as_held]


def test_a_column_type_is_only_a_type(postgres, sqlite):
    types = {"note": "text); DROP TABLE other; --"}
    sink = PostgresSink(postgres.uri, "items", state=sqlite("s"), model=Product, column_types=types)
    with pytest.raises(ConfigurationError, match="syntax error"):
        CopyBuilder(memory(), sink).run()


def test_names_and_values_stay_data(postgres, sqlite):
    odd = 'a"; DROP TABLE x; -- %s $1 {}'
    quoted = odd.replace('"', '""')
    postgres.execute(f'CREATE SCHEMA "My"; CREATE TABLE "My"."{quoted}" ("{quoted}" text UNIQUE)')
    source = memory({odd: odd}, {odd: "'"}, key=odd)
    sink = PostgresSink(postgres.uri, f"My.{odd}", key=odd, state=sqlite("state"))
    builder = CopyBuilder(source, sink)
    builder.run()
    source.delete(["'"])
    assert builder.run().deleted == 1
    back = PostgresSource(postgres.uri, f"My.{odd}", key=odd)
    assert [document for _, document in back.fetch_documents([odd, "'"])] == [{odd: odd}]


def test_each_refused_row_fails_alone_and_keeps_its_old_version(postgres, table):
    source = memory(*({"id": n, "n": n} for n in range(20)))
    builder = CopyBuilder(source, table("id int PRIMARY KEY, n int CHECK (n >= 0), t varchar(3)"))
    builder.run()
    bad = [{"n": -1}, {"n": "many"}, {"t": "long"}, {"t": "\0"}, {"colour": "red"}]
    source.update({"id": n, "n": 100} for n in range(20))
    source.update([{"id": n, **fields} for n, fields in enumerate(bad)] + [{"id": "x"}])
    report = builder.run()
    errors = {failure.key: failure.error for failure in report.failures}
    assert (report.built, set(errors)) == (15, {0, 1, 2, 3, 4, "x"})
    assert "check constraint" in errors[0]
    assert "no column 'colour'" in errors[4]
    assert [row["n"] for row in rows(postgres)] == [0, 1, 2, 3, 4] + [100] * 15


def test_a_unique_value_passes_from_an_orphan_to_a_new_row(postgres, table):
    source = memory({"id": 1, "email": "a"})
    builder = CopyBuilder(source, table("id int PRIMARY KEY, email text UNIQUE"))
    builder.run()
    source.delete([1])
    source.update({"id": 2, "email": "a"})
    assert builder.run().ok
    assert rows(postgres) == [{"id": 2, "email": "a"}]


def test_absent_fields_get_defaults_and_numbered_columns_stay(postgres, table):
    columns = "id int PRIMARY KEY, number serial, n int DEFAULT 7, "
    columns += "twice int GENERATED ALWAYS AS (2 * n) STORED"
    source = memory({"id": 1, "n": 1})
    builder = CopyBuilder(source, table(columns))
    builder.run()
    source.update({"id": 1})
    builder.run()
    assert rows(postgres) == [{"id": 1, "number": 1, "n": 7, "twice": 14}]
    assert drift(builder) == {}


def test_with_a_model_other_columns_are_left_alone(postgres, table):
    class Item(BaseModel):
        id: int
        n: int

    source = memory({"id": 1, "n": 1})
    builder = CopyBuilder(source, table("id int PRIMARY KEY, n int, note text", model=Item))
    builder.run()
    postgres.execute("UPDATE items SET note = 'theirs'")
    source.update({"id": 1, "n": 2})
    builder.run()
    assert rows(postgres) == [{"id": 1, "n": 2, "note": "theirs"}]
    assert drift(builder) == {}


def test_verify_finds_drift_and_a_full_run_mends_it(postgres, table):
    source = memory(*({"id": n, "x": n / 3} for n in range(4)))
    builder = CopyBuilder(source, table("id int PRIMARY KEY, x real"))
    builder.run()
    right = rows(postgres)
    postgres.execute("UPDATE items SET x = 5 WHERE id = 1; UPDATE items SET id = 9 WHERE id = 2")
    assert drift(builder) == {1: "differs", 2: "missing", 9: "extra"}
    assert builder.run(full=True).ok
    assert rows(postgres) == right


def test_keys_that_the_table_cannot_tell_apart_are_an_error(table):
    builder = CopyBuilder(memory({"id": 1}), table("id text PRIMARY KEY"))
    builder.run()
    builder.source.update({"id": "1"})
    with pytest.raises(ConfigurationError, match="cannot tell the keys"):
        builder.run()


def test_groups_need_no_column_for_their_members_or_dates(postgres, table):
    source = memory(
        *({"id": n, "g": n % 2, "last_updated": datetime(2024, 1, 1)} for n in range(5))
    )
    sink = table("g int PRIMARY KEY, size int", key="g")
    GroupBuilder.from_function(lambda items: {"size": len(items)}, source, sink, ["g"]).run()
    assert rows(postgres) == [{"g": 0, "size": 3}, {"g": 1, "size": 2}]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (None, "has no table 'items'"),
        ("k int", "no column 'id'"),
        ("id int", "CREATE UNIQUE INDEX"),
    ],
)
def test_an_unfit_table_is_refused_with_the_remedy(postgres, sqlite, columns, message):
    if columns:
        postgres.execute(f"CREATE TABLE items ({columns})")
    with pytest.raises(ConfigurationError, match=message):
        CopyBuilder(memory({"id": 1}), PostgresSink(postgres.uri, "items", state=sqlite("s"))).run()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("missing", "does not exist"),
        ("SELECT * FROM missing", "does not exist"),
        ("SELECT 1 AS k", "no column 'id'"),
        ("SELECT 1 AS id, 2 AS id", "two columns"),
        ("SELECT NULL::int AS id", "cannot be a key"),
        ("SELECT '2024-01-01 00:00:00.0001'::timestamp AS id", "cannot be a key"),
        ("SELECT id, 1 / id AS x FROM generate_series(0, 1) AS id", "division by zero"),
        ("SELECT nextval('counter') AS id", "read-only"),
    ],
)
def test_an_unfit_source_is_an_error_and_not_empty(postgres, table, message):
    postgres.execute("CREATE SEQUENCE counter")
    with pytest.raises(ConfigurationError, match=message):
        CopyBuilder(PostgresSource(postgres.uri, table), MemoryStore(key="id")).run()


def test_look_ups_fetch_only_the_rows_that_they_name(postgres, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_BATCH", 2)
    postgres.execute(
        "CREATE TABLE items AS SELECT n AS id, n / 3 AS g FROM generate_series(0, 99) n"
    )
    fetched = set()

    class Counting(PostgresSource):
        def fetch_documents(self, keys):
            fetched.update(keys)
            return super().fetch_documents(keys)

    items = Counting(postgres.uri, "items")
    lookups = {"one": Lookup(items, on="ref"), "all": Lookup(items, on="ref", to="g", many=True)}
    source = memory({"id": 1, "ref": 2}, {"id": 2, "ref": "none"})
    target = MemoryStore(key="id")

    def join(item, one, all):
        return {"g": one and one["g"], "ids": sorted(each["id"] for each in all)}

    builder = MapBuilder.from_function(join, source, target, lookups=lookups)
    builder.run()
    postgres.execute("UPDATE items SET g = 2 WHERE id = 50")
    fetched.clear()
    assert builder.run().built == 1
    assert [(doc["g"], doc["ids"]) for doc in target.query()] == [(0, [6, 7, 8, 50]), (None, [])]
    assert len(fetched) < 10


def test_passwords_are_in_no_message_or_spec(postgres, postgres_server, dead_port, monkeypatch):
    def error_for(uri, kind):
        with pytest.raises(kind) as caught:
            PostgresSource(uri, "items").exists()
        return str(caught.value)

    wrong = postgres.uri.replace(postgres_server.password, "wr0ng-guess")
    dead = postgres.uri.replace(str(postgres_server.port), str(dead_port))
    source = PostgresSource(wrong, "items")
    texts = [
        error_for(wrong, ConfigurationError),
        error_for(wrong.replace("-guess", "@guess"), ConfigurationError),
        error_for(dead, StoreUnavailable),
        repr(source) + source.identity + json.dumps(source.as_dict()),
    ]
    assert not [text for text in texts if "guess" in text or postgres_server.password in text]

    monkeypatch.setenv("SHOP", postgres.uri)
    by_reference = PostgresSource(EnvSecret("SHOP"), "pg_class")
    assert PostgresSource.from_dict(by_reference.as_dict()).exists()
    assert postgres_server.password.encode() not in pickle.dumps(by_reference)


JOB = """
from prefect_builders import MapBuilder
from prefect_builders.stores import EnvSecret, PostgresSink, PostgresSource, SQLiteStore

def double(row):
    return {"n": 2 * row["id"]}

source = PostgresSource(EnvSecret("SHOP"), "SELECT generate_series(1, 300) AS id")
sink = PostgresSink(EnvSecret("SHOP"), "items", state=SQLiteStore("state.db", "items"))
__builder__ = MapBuilder.from_function(double, source, sink)
"""


def test_the_flow_and_the_commands_that_look(postgres, prefect, tmp_path):
    postgres.execute("CREATE TABLE items (id int PRIMARY KEY, n int)")
    (tmp_path / "job.py").write_text(JOB)

    def exit_code(*arguments):
        done = command(*arguments, "job.py", cwd=tmp_path, env={"SHOP": postgres.uri})
        assert "Traceback" not in done.stderr
        return done.returncode

    assert exit_code("run", "--workers", "2") == 0
    assert rows(postgres) == [{"id": n, "n": 2 * n} for n in range(1, 301)]
    postgres.execute("DELETE FROM items WHERE id = 7")
    assert [exit_code("status"), exit_code("verify")] == [1, 1]
    assert len(rows(postgres)) == 299


def test_a_release_keeps_views_and_other_columns_and_writes_only_what_differs(postgres, table):
    class Item(BaseModel):
        id: int
        n: int

    sink = table("id int PRIMARY KEY, n int, note text, number serial", model=Item)
    source = memory(*({"id": n, "n": n} for n in range(2)))
    CopyBuilder(source, sink, name="items").run()
    postgres.execute("CREATE VIEW seen AS SELECT id, n, note FROM items")
    builder = MapBuilder.from_function(lambda item: {"n": -item["n"]}, source, sink, name="items")
    builder.run(stage=True)
    postgres.execute("UPDATE items SET note = 'theirs'")
    version_of_first = "SELECT xmin::text FROM items WHERE id = 0"
    before = rows(postgres, version_of_first)
    assert builder.publish().ok
    assert rows(postgres, "SELECT * FROM seen ORDER BY id") == [
        {"id": n, "n": -n, "note": "theirs"} for n in range(2)
    ]
    assert rows(postgres, version_of_first) == before


def test_a_first_release_makes_the_table_and_one_that_would_renumber_is_refused(postgres, sqlite):
    class Item(BaseModel):
        id: int

    sink = PostgresSink(postgres.uri, "public.items", state=sqlite("state"), model=Item)
    builder = CopyBuilder(memory({"id": 1}), sink)
    builder.run(stage=True)
    assert builder.publish().ok
    assert rows(postgres) == [{"id": 1}]
    postgres.execute("ALTER TABLE items ADD number serial")
    sink = PostgresSink(postgres.uri, "public.items", state=sqlite("state"))
    with pytest.raises(ConfigurationError, match="new numbers in 'number'"):
        CopyBuilder(builder.source, sink, version=2).run(stage=True)


def test_a_staged_table_is_read_through_its_sink_and_not_through_a_source(postgres, table, sqlite):
    sink = table("id int PRIMARY KEY")
    first = CopyBuilder(memory({"id": 1}), sink, name="first")
    copies = sqlite("copies", key="id")

    def stage(source):
        return Pipeline([first, CopyBuilder(source, copies, name="second")]).run(stage=True)

    with pytest.raises(ConfigurationError, match="through a PostgresSource"):
        stage(PostgresSource(postgres.uri, "items"))
    assert stage(sink).ok
    assert (rows(postgres), copies.generations().open(1).distinct("id")) == ([], [1])


def test_prune_and_retire_reach_every_generation(postgres, tmp_path, monkeypatch):
    def everything():
        tables = rows(postgres, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return [rows(postgres, f'SELECT * FROM "{each["tablename"]}"') for each in tables]

    sink = f"PostgresSink({postgres.uri!r}, 'people', key='id', state=state, model=Person)"
    check_erasure(sink, everything, tmp_path, monkeypatch)
