"""After a deletion, a run and `prune`, no store has a trace. After `retire`, none has anything."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import prefect_builders
from prefect_builders import ConfigurationError, limits
from prefect_builders.cli.prune import prune
from prefect_builders.cli.retire import retire
from prefect_builders.cli.status import status
from prefect_builders.cli.step import prechunk
from prefect_builders.housekeeping.side_stores import SIDE_STORES
from prefect_builders.loading.files import load
from prefect_builders.stores import Sink, as_store
from tests.support.command import command

ERASED = "ada@erased.example"
KEPT = "bob@kept.example"
FILE = """
import json
from pathlib import Path

from prefect_builders import SKIP, CopyBuilder, EnrichBuilder, FlatMapBuilder, GroupBuilder
from prefect_builders import Lookup, MapBuilder, cached
from prefect_builders.checks import not_null, references
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MongoStore, Sink, SQLiteStore


def store(name, key="email"):
    return STORE


@cached
def shout(*texts):
    return [f"{text}!" for text in texts]


def profile(person):
    return {"loud": shout(person["email"]), "team": person["team"]}  # EDIT


def batched(people):
    return [{"loud": loud} for loud in shout(*(person["email"] for person in people))]


def fussy(person):
    if "ada" in person["email"]:
        raise ValueError(f"cannot reach {person['email']}")
    return {}


def keep_rows(rows):
    with Path("sink.log").open("a") as log:
        log.writelines(json.dumps([row["email"], True]) + "\\n" for row in rows)


def drop_rows(keys):
    with Path("sink.log").open("a") as log:
        log.writelines(json.dumps([key, False]) + "\\n" for key in keys)


people, profiles = store("people"), store("profiles")
sink = Sink(keep_rows, drop_rows, key="email", state=store("state"))
__builders__ = [
    EnrichBuilder.from_function(
        lambda p: {"tag": p["name"]}, people, ["name"], ["tag"], name="tag", cache_on=["name"],
        checks=[not_null("tag")],
    ),
    MapBuilder.from_function(profile, people, profiles, checks=[references("email", people)]),
    MapBuilder.from_batch_function(batched, profiles, store("batched")),
    MapBuilder.from_function(lambda p: {"t": 1}, people, store("same"), name="same"),
    MapBuilder.from_function(lambda p: SKIP, people, store("skipped"), name="skipped"),
    MapBuilder.from_function(fussy, people, store("fussy")),
    FlatMapBuilder.from_function(lambda p: [], people, store("none", "id"), name="none"),
    FlatMapBuilder.from_function(lambda p: [p, p], profiles, store("two", "id"), name="two"),
    GroupBuilder.from_function(
        lambda members: {"all": [each["email"] for each in members]},
        profiles, store("teams", "id"), grouping_properties=["team"], name="teams",
    ),
    MapBuilder.from_function(
        lambda order, buyer: {"by": buyer and buyer["name"]},
        store("orders", "id"), store("views", "id"), name="views", cache_on=["buyer"],
        lookups={"buyer": Lookup(people, on="buyer", to="number")},
    ),
    MapReduceBuilder(
        profiles, store("totals", "id"), [lambda p: [("all", p["email"]), (p["email"], "")]],
        lambda key, values: {"least": min(values)}, lambda key, values: min(values), name="totals",
    ),
    CopyBuilder(profiles, sink, name="export"),
    CopyBuilder(profiles, store("staged"), name="staged", staged=True),
]
"""


class Project:
    """A file with every kind of builder, on SQLite or on MongoDB."""

    def __init__(self, folder, database=None):
        self.folder = folder
        self.database = database
        self.file = str(folder / "shop.py")
        self.text = FILE.replace("STORE", 'SQLiteStore("shop.db", name, key=key)')
        if database is not None:
            host, port = database.client.address
            uri = f"mongodb://{host}:{port}/?directConnection=true"
            self.text = FILE.replace(
                "STORE", f"MongoStore({database.name!r}, name, uri={uri!r}, key=key)"
            )
        self.edit("", "")
        self.declare_the_sink_empty()

    def declare_the_sink_empty(self):
        for builder in self.builders.values():
            if isinstance(getattr(builder, "target", None), Sink):
                as_store(builder.target).claim(take_over=True)

    def edit(self, old, new):
        assert old in self.text
        self.text = self.text.replace(old, new, 1)
        Path(self.file).write_text(self.text)
        self.builders = {builder.name: builder for builder in load(self.file)}
        self.people = self.builders["profile"].source

    def run(self):
        return {name: builder.run() for name, builder in self.builders.items()}

    def collections(self):
        """Return the bytes of every collection in the database, by name."""
        if self.database is not None:
            names = self.database.list_collection_names()
            return {name: b"".join(self.database[name].find_raw_batches()) for name in names}
        with closing(sqlite3.connect(self.folder / "shop.db")) as file:
            found = {name: b"" for (name,) in file.execute("SELECT name FROM collections")}
            sql = "SELECT name, data FROM documents JOIN collections c ON c.id = collection"
            for name, data in file.execute(sql):
                found[name] += data
            return found

    def holders_of(self, text):
        forms = (text.encode(), text.encode().hex().upper().encode())  # A resume token is in hex.
        return {name for name, data in self.collections().items() if any(f in data for f in forms)}


@pytest.fixture(params=["sqlite", "mongo"])
def project(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "COMBINE_EVERY", 3)  # so that a total has partial results
    monkeypatch.setattr(limits, "BUCKET_SIZE", 2)
    if request.param == "sqlite":
        yield filled(Project(tmp_path))
        return
    with request.getfixturevalue("replica_set").client() as client:
        yield filled(Project(tmp_path, client["erasure"]))
        client.drop_database("erasure")


def filled(project):
    emails = [ERASED, KEPT, *(f"p{number}@kept.example" for number in range(6))]
    project.people.update(
        [{"email": each, "name": each, "number": n, "team": 1} for n, each in enumerate(emails)]
    )
    project.builders["views"].source.update([{"id": 1, "buyer": 0}, {"id": 2, "buyer": 1}])
    project.run()
    return project


def rows_in_sink(project):
    lines = (project.folder / "sink.log").read_text().splitlines()
    return {key for key, is_there in dict(map(json.loads, lines)).items() if is_there}


def test_a_run_and_prune_leave_no_trace(project, capsys):
    project.people.update({"email": ERASED, "name": f"Dr {ERASED}", "number": 0, "team": 1})
    project.edit('{"t": 1}', '{"t": 0 + 1}')
    project.run()
    project.builders["same"].run(full=True)
    project.people.update({"email": ERASED, "name": ERASED, "number": 0, "team": 1})
    project.run()
    prechunk(project.file, select="batched", full=True)  # This run is abandoned.
    project.builders["two"].run(stage=True, full=True)
    holders = project.holders_of(ERASED)
    kinds = {re.sub(r"_[0-9a-f]+$", "", name.rpartition(".")[2]) for name in holders}
    assert kinds >= {"_pairs", "_partials", "_release", "_runs", "_confirmations", "_renewals"}
    assert kinds >= {
        "_cache",
        "_uses",
        "_failures",
        "_skipped",
        "_sources",
        "_marks",
        "_references",
    }

    project.people.remove_docs({"email": ERASED})
    project.run()

    prune(project.file, older_than="1h")
    assert {"profiles._removed", "profiles._cache"} <= project.holders_of(ERASED)
    capsys.readouterr()
    prune(project.file)
    said = capsys.readouterr()
    assert "profile: 1 removed from the removed orphans\n" in said.out
    assert "may still hold" not in said.err
    assert project.holders_of(ERASED) == set()
    assert ERASED not in rows_in_sink(project)
    for file in project.folder.glob("shop.db*"):
        assert ERASED.encode() not in file.read_bytes()

    # Nothing that is needed has gone.
    assert not any(report.built or report.mapped for report in project.run().values())
    for name in ("profile", "views"):
        project.builders[name].target.remove_docs({})
        assert project.builders[name].run().calls == 0


def test_retiring_every_builder_leaves_only_the_sources_and_empty_targets(project, capsys):
    project.builders["two"].run(stage=True, full=True)
    before = project.collections()
    assert retire(project.file, "totals") == 2
    assert "totals._pairs_" in capsys.readouterr().out
    assert project.collections() == before

    assert retire(project.file, "export", yes=True) == 0
    assert rows_in_sink(project) == set()
    names = [name for name in project.builders if name not in ("export", "profile")]
    Path(project.file).write_text(project.text + "__builders__ = __builders__[1:2]\n")
    for name in [*names, "profile"]:
        assert retire(project.file, name, yes=True) == 0
    left = project.collections()
    assert {name for name in left if left[name]} == {"people", "orders"}
    assert [name for name in left if "._" in name] == []
    assert "tag" not in project.people.query_one()
    with pytest.raises(ConfigurationError, match="no record of a builder 'totals'"):
        retire(project.file, "totals", yes=True)
    project.edit("", "")
    project.declare_the_sink_empty()
    assert all(report.ok for name, report in project.run().items() if name != "fussy")
    assert len(rows_in_sink(project)) == 8


SHARING = """
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

items, out = (SQLiteStore("shop.db", name, key="k") for name in ("items", "out"))


def half(name, odd, target=out, **options):
    options |= {"name": name, "query": {"odd": odd}, "cache_on": ["k"]}
    return MapBuilder.from_function(lambda d: {"v": 1 / (d["k"] - 3)}, items, target, **options)


__builders__ = [half("even", False), half("odd", True, delete_orphans=False)]
"""


@pytest.fixture
def halves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop.py").write_text(SHARING)
    even, odd = load("shop.py")
    even.source.update([{"k": k, "odd": k % 2 == 1} for k in range(300)])
    assert (even.run().built, odd.run().failed) == (150, 1)
    return even, odd


def test_status_names_a_builder_that_the_file_lacks_and_retire_spares_the_other(halves, capsys):
    even, _ = halves
    status("shop.py", select="even")
    assert "retire" not in capsys.readouterr().err
    Path("shop.py").write_text(SHARING + "del __builders__[1]")
    assert "prefect-builders retire shop.py odd\n" in command("status", "shop.py").stderr
    assert command("retire", "shop.py", "odd", "--yes").returncode == 0

    assert status("shop.py") == 0
    assert "retire" not in capsys.readouterr().err
    sizes = [even.target.side_store(each).count() for each in ("_cache", "_failures", "_manifest")]
    assert (even.target.count(), sizes) == (150, [150, 0, 1])
    assert even.run().built == 0


def test_a_name_with_two_targets_needs_the_target(halves):
    others = "".join(
        f'half("twin", False, SQLiteStore("shop.db", "{n}", key="k")).run()\n' for n in "ab"
    )
    Path("other.py").write_text(SHARING + others)
    load("other.py")
    with pytest.raises(ConfigurationError, match=r"shop.db:a, shop.db:b. Choose one with --target"):
        retire("shop.py", "twin", yes=True)
    assert retire("shop.py", "twin", target="shop.db:a", yes=True) == 0
    assert retire("shop.py", "twin") == 2


def test_prune_says_what_may_still_hold_deleted_data(halves, capsys):
    even, odd = halves
    even.source.remove_docs({"k": {"$lt": 2}})
    odd.run()
    prune("shop.py")
    said = capsys.readouterr().err
    assert "even may still hold deleted data: 1 items are not up to date" in said
    assert "1 items have failed" in said
    assert "1 documents without a source stay in shop.db:out, by delete_orphans=False" in said


def test_a_source_that_has_lost_most_documents_costs_no_cached_result(halves):
    even, _ = halves
    even.source.remove_docs({"k": {"$gt": 10}})
    with pytest.raises(ConfigurationError, match="has lost most of its input"):
        prune("shop.py")
    assert even.target.side_store("_cache").count() == 299


MAP_REDUCE = """
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import SQLiteStore

items, out = (SQLiteStore("shop.db", name, key="k") for name in ("items", "totals"))
__builder__ = MapReduceBuilder(items, out, [lambda d: [(1, d["k"])]], lambda *_: {}, name="sum")
"""


def test_pairs_that_no_record_names_are_pruned_and_retired(halves):
    Path("totals.py").write_text(MAP_REDUCE)
    builder = load("totals.py")
    builder.run(limit=5)  # It never comes to reduce.
    assert retire("totals.py", "sum", yes=True) == 0
    assert builder.target.side_suffixes() == []

    builder.run()
    Path("copy.py").write_text(
        MAP_REDUCE
        + "from prefect_builders import CopyBuilder\n__builder__ = CopyBuilder(items, out)"
    )
    assert load("copy.py").run(take_over=True).ok
    prune("copy.py")
    assert not [suffix for suffix in builder.target.side_suffixes() if "pairs" in suffix]


def test_every_kind_of_side_store_has_a_rule():
    made = re.compile(r'^\w*SUFFIX = "(_\w+)"|sibling\("(_\w+)"', re.MULTILINE)
    suffixes = set()
    for file in Path(prefect_builders.__file__).parent.rglob("*.py"):
        if file.parent.name != "testing":
            suffixes.update("".join(groups) for groups in made.findall(file.read_text()))
    assert suffixes - {kind.suffix for kind in SIDE_STORES} == {"_enrichers"}  # It names fields.
