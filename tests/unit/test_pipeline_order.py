import json
import re
from itertools import permutations

import pytest

from prefect_builders import ConfigurationError, CopyBuilder, ProjectionBuilder
from prefect_builders.cli import app
from prefect_builders.dataflow import Pipeline
from prefect_builders.dataflow.diagrams import as_mermaid, as_tree
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore, MongoURIStore, SQLiteStore


@pytest.fixture
def step(tmp_path):
    """A builder from some collections to another. Each has store objects of its own."""

    def make(name, sources, target):
        *read, written = (
            SQLiteStore(tmp_path / "t.db", each, key="k") for each in sources + target
        )
        builder = ProjectionBuilder(read, written)
        builder.name = name
        return builder

    return make


@pytest.fixture
def diamond(step):
    return [step("A", "s", "a"), step("B", "a", "b"), step("C", "a", "c"), step("D", "bc", "d")]


def needs(pipeline):
    return {name: "".join(sorted(before)) for name, before in pipeline.graph().needs.items()}


def test_the_order_does_not_depend_on_the_listing(diamond):
    for listed in permutations(diamond):
        assert needs(Pipeline(listed)) == {"A": "", "B": "A", "C": "A", "D": "BC"}


def test_objects_that_name_one_collection_are_one_store(tmp_path):
    one, two = tmp_path / "1.json", tmp_path / "2.json"
    same = [
        (MongoStore("db", "c", "127.0.0.1"), MongoURIStore("mongodb://localhost:27017/db", "c")),
        (JSONStore(one, read_only=False), JSONStore([two, one])),
    ]
    for written, read in [*same, (MemoryStore("m"), MemoryStore("m"))]:
        builders = [CopyBuilder(read, MemoryStore("out")), CopyBuilder(MemoryStore(), written)]
        assert len(Pipeline(builders).graph().roots) == (1 if (written, read) in same else 2)


def test_two_host_names_may_be_one_server_unless_that_makes_a_cycle():
    def copy(name, source, target):
        stores = (MongoStore("db", collection, host) for host, collection in (source, target))
        return CopyBuilder(*stores, name=name)

    one, other = "db.example.test", "alias.example.test"
    first, second = copy("A", (one, "s"), (one, "a")), copy("B", (other, "a"), (other, "b"))
    assert needs(Pipeline([second, first])) == {"A": "", "B": "A"}
    assert needs(Pipeline([first, copy("B", (other, "a"), (other, "s"))])) == {"A": "", "B": "A"}


def test_a_cycle_is_refused_by_name(step):
    builders = [step("A", "c", "a"), step("B", "a", "b"), step("C", "b", "c"), step("Z", "c", "z")]
    with pytest.raises(ConfigurationError, match=r"cycle, A → B → C → A: B waits for A \(t.db:a\)"):
        Pipeline(builders)


def test_those_that_share_a_target_go_as_listed_and_may_read_it(step):
    first, second, reader = step("F", "st", "t"), step("S", "t", "t"), step("R", "t", "r")
    assert needs(Pipeline([reader, first, second])) == {"F": "", "S": "F", "R": "FS"}
    assert needs(Pipeline([second, first])) == {"S": "", "F": "S"}


def test_builders_of_one_name_are_told_apart(step):
    builders = [step("X", "s", "a"), step("X", "s", "b"), step("X", "t", "b"), step("Y", "s", "y")]
    assert list(Pipeline(builders).nodes) == ["X.a", "X.b.1", "X.b.2", "Y"]
    assert builders[0].name == "X"


@pytest.mark.parametrize(
    ("names", "reach", "expected"),
    [
        ("B", {}, {"B": ""}),
        ("B", {"upstream": True}, {"A": "", "B": "A"}),
        ("B", {"downstream": True}, {"B": "", "D": "B"}),
        ("B", {"upstream": True, "downstream": True}, {"A": "", "B": "A", "D": "AB"}),
        (["D", "A"], {}, {"A": "", "D": "A"}),
    ],
)
def test_selection(diamond, names, reach, expected):
    assert needs(Pipeline(diamond).select(names, **reach)) == expected


def test_what_is_no_pipeline_is_refused(diamond):
    for mistake, message in [
        (lambda: Pipeline([]), "one or more builders"),
        (lambda: Pipeline(diamond[0]), "a list of"),
        (lambda: Pipeline([diamond[0], "B"]), "a str is not a builder"),
        (lambda: Pipeline(diamond + diamond[:1]), "listed twice"),
        (lambda: Pipeline(diamond).select("E"), "no 'E' to select (there are: A, B, C, D)"),
    ]:
        with pytest.raises(ConfigurationError, match=re.escape(message)):
            mistake()


def test_the_tree(diamond):
    assert as_tree(Pipeline(diamond).graph()).splitlines() == [
        "A",
        "├── B (t.db:a)",
        "│   └── D (t.db:b)",
        "└── C (t.db:a)",
        "    └── D (t.db:c), see above",
    ]


def test_names_stay_text_in_mermaid(step):
    graph = Pipeline([step('a"]\nclick <b>', "s", "a"), step("end_of", "a", "b")]).graph()
    assert as_mermaid(graph).splitlines() == [
        "flowchart LR",
        '    n1["a#34;#93;#10;click #60;b#62;"]',
        '    n2["end_of"]',
        '    n1 -->|"t.db#58;a"| n2',
    ]


SHOP = """
from pathlib import Path
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

def store(name):
    return SQLiteStore(Path(__file__).with_name("shop.db"), name, key="k")

def invert(item):
    return {"n": 1 / item["n"]}

def negate(item):
    return {"n": -item["n"]}

__builders__ = [
    MapBuilder.from_function(negate, store("inverted"), store("negated")),
    MapBuilder.from_function(invert, store("items"), store("inverted")),
]
"""


def test_plan_failures_and_graph_take_a_pipeline(tmp_path, capsys, monkeypatch):
    from prefect_builders.loading.files import load

    def command(name, *options):
        app([name, str(file), *options], exit_on_error=False)
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "ordered_shop.py").write_text(SHOP)
    with SQLiteStore(tmp_path / "shop.db", "items", key="k") as items:
        items.update([{"k": k, "n": k, "last_updated": 1} for k in range(3)])
    assert command("graph") == "invert\n└── negate (shop.db:inverted)\n"
    assert command("graph", "--select", "negate", "--mermaid").endswith('n1["negate"]\n')
    assert command("plan").startswith("invert: 3 to build")
    assert command("plan").endswith("negate: to be planned after invert\n")

    load(str(file))[1].run()
    plans = json.loads(command("plan", "--json", "--select", "negate", "--upstream"))
    assert [(p["builder"], p["after"], p["plan"]["to_build"]) for p in plans] == [
        ("invert", [], 1),
        ("negate", ["invert"], 2),
    ]
    failures = json.loads(command("failures", "--json"))
    assert [(each["builder"], each["failed"]) for each in failures] == [
        ("invert", 1),
        ("negate", 0),
    ]
    assert "0: ZeroDivisionError" in command("failures", "--select", "invert")
    with pytest.raises(ConfigurationError, match="need a name"):
        command("plan", "--upstream")
