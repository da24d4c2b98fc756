import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any, List, Literal, Protocol  # noqa: UP035 - nodes in the wild use it

import numpy as np
import pandas as pd
import pytest

from prefect_builders import BuildFailed, ConfigurationError
from prefect_builders.dataflow import (
    ComputationalNode,
    DataFlow,
    FunctionNode,
    InputNode,
    KeyValueParameter,
    LibTag,
    OutputNode,
    Parameters,
    Tags,
    TypeTag,
)
from prefect_builders.dataflow.type_checks import fits
from prefect_builders.stores import MemoryStore


class Table(InputNode):
    _output_vars = {"dataset": pd.DataFrame}

    def execute(self):
        self.dataset = pd.DataFrame({"n": [1, None], "tags": [["a"], ["b"]]})


class Transformer(ComputationalNode):
    _input_vars = {"dataset": pd.DataFrame}
    _output_vars = {"dataset": pd.DataFrame}

    @classmethod
    def _get_tags(cls):
        return Tags(LibTag.PANDAS, TypeTag.TRANSFORMER)


class Marks(Transformer):
    _output_vars = {"selection": pd.Series}

    def execute(self):
        self.selection = self.dataset["n"].notna()


class Drops(Transformer):
    def __init__(self, node_id: str, subset: List[str] = None):  # noqa: RUF013, UP006
        self.parameters = Parameters(columns=KeyValueParameter("subset", List[str], value=subset))  # noqa: UP006
        super().__init__(node_id)

    def execute(self):
        self.dataset = self.dataset.dropna(**self.parameters.get_dict())


class Keeps(OutputNode):
    _input_vars = {"dataset": pd.DataFrame, "note": str | None}

    def execute(self):
        return "whatever it returns is ignored"


def wired(*edges):
    dataflow = DataFlow("test")
    dataflow.add_edges(edges)
    return dataflow


def test_nodes_run_in_the_order_of_their_edges():
    source, drop, sink = Table("source"), Drops("drop", ["n"]), Keeps("sink")
    dataflow = wired(drop @ "dataset" > sink @ "dataset", source @ "dataset" > drop @ "dataset")
    report = dataflow.execute()
    assert list(report.steps) == ["source", "drop", "sink"]
    assert report.ok
    assert list(sink.dataset["n"]) == [1]
    assert sink.note is None


def test_variables_and_tags_are_inherited():
    assert Marks._input_vars == {"dataset": pd.DataFrame}
    assert Marks._output_vars == {"dataset": pd.DataFrame, "selection": pd.Series}
    assert Transformer._output_vars == {"dataset": pd.DataFrame}
    assert Marks._get_tags() == Tags("pandas", "Transformer")


A, B, M, K = Table("a"), Table("b"), Marks("m"), Keeps("k")
D, E = Drops("d"), Drops("e")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: wired(M @ "selection" > K @ "dataset"),
            "m @ 'selection' gives pandas.Series, but k @ 'dataset' takes pandas.DataFrame",
        ),
        (lambda: wired(A @ "data" > K @ "dataset"), "no output 'data' (its outputs: dataset)"),
        (lambda: wired(A @ "dataset" > B @ "dataset"), "no input 'dataset' (its inputs: none)"),
        (lambda: DataFlow("x").add_nodes([A, Table("a")]), "two nodes have the id 'a'"),
        (
            lambda: wired(A @ "dataset" > K @ "dataset", B @ "dataset" > K @ "dataset"),
            "k @ 'dataset' is fed twice, by a @ 'dataset' and by b @ 'dataset'",
        ),
        (lambda: wired(M @ "dataset" > K @ "dataset").execute(), "no edge feeds m @ 'dataset'"),
        (
            lambda: wired(D @ "dataset" > E @ "dataset", E @ "dataset" > D @ "dataset").execute(),
            "there is a cycle, d → e → d",
        ),
        (lambda: A @ "dataset" > D @ "dataset" > K @ "dataset", "cannot be chained"),
        (lambda: A > K, "name the variables"),
        (lambda: A @ "dataset" > K, "name the variables"),
        (lambda: DataFlow("x").add_node(Table), "not a class Table"),
        (lambda: DataFlow("x").execute(), "has no nodes"),
        (lambda: Table("t").with_options(timeout=-1), "timeout must be"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(mistake, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        mistake()
    assert A.dataset is None


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        (bool, int, True),
        (int, float, True),
        (float, int, False),
        (np.int64, int, True),
        (Literal["a"], str, True),
        (Literal["a"], int, False),
        (list[int], Sequence[int], True),
        (list[str], list[int], False),
        (int, int | None, True),
        (int | None, int, False),
        (Any, int, True),
        (object, int, False),
    ],
)
def test_which_types_fit(given, wanted, expected):
    assert fits(given, wanted) is expected


def test_a_node_that_changes_its_input_changes_nobody_elses():
    def vandal(dataset):
        dataset.loc[0, "n"] = 99
        dataset["tags"][0].append("changed")

    source, first, sink = Table("source"), FunctionNode("vandal", vandal), Keeps("sink")
    wired(source @ "dataset" > first @ "dataset", source @ "dataset" > sink @ "dataset").execute()
    assert first.dataset.iloc[0].tolist() == [99, ["a", "changed"]]
    assert sink.dataset.iloc[0].tolist() == source.dataset.iloc[0].tolist() == [1, ["a"]]


def test_a_node_that_changes_its_parameters_finds_them_unchanged_next_time():
    class Counts(InputNode):
        _output_vars = {"result": int}

        def execute(self):
            self.parameters.n.value += 1
            self.result = self.parameters.n.value

    def change(table, settings):
        table["tags"][0].append("b")
        settings["seen"].append(1)
        return len(table["tags"][0]) + len(settings["seen"])

    table, settings = pd.DataFrame({"tags": [["a"]]}), {"seen": [], "lock": threading.Lock()}
    function, counts = FunctionNode("f", change, table=table, settings=settings), Counts("c")
    counts.parameters = Parameters(n=KeyValueParameter("n", int, 0))
    (dataflow := DataFlow("test")).add_nodes([function, counts])
    for _ in range(2):
        dataflow.execute()
        assert (function.result, counts.result) == (3, 1)
    counts.parameters.n.value = 5
    dataflow.execute()
    assert (counts.result, table["tags"][0], settings["seen"]) == (6, ["a"], [])


def test_a_parameter_that_a_retry_would_find_half_read_is_refused(tmp_path):
    with (tmp_path / "log").open("w") as log, (tmp_path / "log").open() as lines:
        for rows in (lines, (n for n in range(3))):
            with pytest.raises(ConfigurationError, match=r"parameter rows .* read only once"):
                FunctionNode("f", lambda rows: list(rows), rows=rows)
        assert KeyValueParameter("log", Any, log).value is log


def test_stores_and_callbacks_within_inputs_and_parameters_are_not_copies():
    def write(given, fixed, tell, sentinel):
        for k, store in enumerate(given + fixed):
            store.update({"k": k})
        tell(sentinel)

    store, told, sentinel = MemoryStore(key="k"), [], object()
    node = FunctionNode("write", write, fixed=[store], tell=told.append, sentinel=sentinel)
    wired(FunctionNode("give", lambda: [store]) @ "result" > node @ "given").execute()
    assert (store.distinct("k"), told) == ([0, 1], [sentinel])


def test_a_failure_skips_what_follows_and_spares_the_rest():
    source, sink, other = Table("source"), Keeps("sink"), Keeps("other")
    bad = FunctionNode("bad", lambda dataset: dataset["absent"])
    dataflow = wired(
        source @ "dataset" > bad @ "dataset",
        bad @ "result" > sink @ "dataset",
        source @ "dataset" > other @ "dataset",
    )
    with pytest.raises(BuildFailed, match="bad: failed: KeyError: 'absent'") as raised:
        dataflow.execute()
    steps = raised.value.report.steps
    assert (steps["sink"].state, steps["sink"].error) == ("skipped", "bad failed")
    assert steps["other"].state == "done"


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda: 3, "must be pandas.DataFrame, but execute() left int"), (lambda: None, "left None")],
)
def test_an_output_of_the_wrong_type_fails_its_node(function, message):
    with pytest.raises(BuildFailed, match=re.escape(message)):
        wired(FunctionNode("f", function) @ "result" > Keeps("k") @ "dataset").execute()


def test_a_value_that_cannot_be_copied_is_named():
    lock, user = FunctionNode("f", lambda: threading.Lock()), FunctionNode("g", lambda x: x)
    with pytest.raises(BuildFailed, match="f @ 'result' must be a value that can be copied"):
        wired(lock @ "result" > user @ "x").execute()


def test_a_function_declares_its_node():
    def count() -> "int":
        return 3

    def scale(n: int, factor: int, offset: int = 1) -> float:
        return n * factor + offset

    source, scaled = FunctionNode("count", count), FunctionNode("scale", scale, "big", factor=10)
    assert scaled._input_vars == {"n": int, "offset": int | None}
    assert scaled._output_vars == {"big": float}
    wired(source @ "result" > scaled @ "n").execute()
    assert scaled.big == 31
    with pytest.raises(ConfigurationError, match="parameter factor must be int"):
        FunctionNode("scale", scale, factor="ten")
    with pytest.raises(ConfigurationError, match="unexpected keyword argument 'size'"):
        FunctionNode("scale", scale, size=1)


def test_a_selection_brings_the_nodes_that_feed_it():
    source, drop, sink, other = Table("source"), Drops("drop"), Keeps("sink"), Keeps("other")
    dataflow = wired(
        source @ "dataset" > drop @ "dataset",
        drop @ "dataset" > sink @ "dataset",
        source @ "dataset" > other @ "dataset",
    )
    assert list(dataflow.select("drop").execute().steps) == ["source", "drop"]
    assert dataflow.select("drop", downstream=True).graph().order() == ["source", "drop", "sink"]
    assert len(dataflow.graph().order()) == 4


def test_parameters_are_checked_named_and_grouped():
    parameters = Parameters(
        columns=KeyValueParameter("subset", list[str], ("a", "b")),
        size=KeyValueParameter("n", int),
    )
    parameters.add_group("drop", ["columns"])
    assert parameters.get_dict() == {"subset": ["a", "b"], "n": None}
    assert parameters.get_dict_from_group("drop") == {"subset": ["a", "b"]}
    with pytest.raises(ConfigurationError, match="parameter n must be int, not 'many'"):
        parameters.size.value = "many"
    with pytest.raises(ConfigurationError, match="parameter n is required"):
        KeyValueParameter("n", int, is_mandatory=True)
    with pytest.raises(ConfigurationError, match="no parameter 'rows'"):
        parameters.add_group("other", ["rows"])
    with pytest.raises(ConfigurationError, match="no group 'other'"):
        parameters.get_dict_from_group("other")


def test_a_parameter_may_be_an_iterable_or_a_protocol():
    class Named(Protocol):
        name: str

    assert KeyValueParameter("columns", Iterable[str], ("a",)).value == ["a"]
    assert KeyValueParameter("who", Named, A).value is A
    with pytest.raises(ConfigurationError, match="parameter columns must be"):
        KeyValueParameter("columns", Iterable[str], [1])


def test_a_password_in_a_parameter_is_in_no_repr_or_error():
    def connect(connection: str):
        raise ValueError(f"cannot log in with {connection.split(':')[2][:11]}")

    node = FunctionNode("f", connect, connection="mongodb://ann:node-pass-1@localhost/")
    dataflow = DataFlow("test")
    dataflow.add_node(node)
    with pytest.raises(BuildFailed, match=r"cannot log in with \*+") as failed:
        dataflow.execute()
    with pytest.raises(ConfigurationError) as refused:
        KeyValueParameter("connection", int, "mongodb://ann:node-pass-2@localhost/")
    assert "node-pass" not in f"{node!r} {failed.value} {refused.value}"
    assert refused.value.__context__ is None
