"""Node libraries, which load only when they are installed, and their reference."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.cli import app
from prefect_builders.dataflow import DataFlow, FunctionNode
from tests.support.servers import ROOT

PLUGIN = '''
from prefect_builders.dataflow import InputNode, Tags, TypeTag

class Sounding(InputNode):
    """Measure the depth.

    Parameters
    ----------
    node_id : str
        The id.
    pings : int
        How many to
        average.

    Output
    ------
    depth : float
        In metres.
    """

    _output_vars = {"depth": float, "noise": list[float]}

    def __init__(self, node_id, pings=3):
        super().__init__(node_id)

    def execute(self):
        self.depth = 1.0

    @classmethod
    def _get_tags(cls):
        return Tags("Sonar", TypeTag.INPUT)
'''


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_package_imports_no_library_and_not_prefect():
    code = "import sys, prefect_builders.dataflow; print(*sys.modules)"
    assert not {"pandas", "sklearn", "prefect"} & set(python(code).stdout.split())
    code = "import sys, prefect_builders.cli.run; print(*sys.modules)"
    assert not {"prefect_builders.dataflow", "prefect"} & set(python(code).stdout.split())


def test_a_missing_library_says_what_to_install():
    result = python(
        "import sys\n"
        "sys.modules['pandas'] = sys.modules['sklearn'] = None\n"
        "try:\n"
        "    from prefect_builders.dataflow import PandasCSVLoader\n"
        "except ImportError as error:\n"
        "    print(error)\n"
        "from prefect_builders.cli import app\n"
        "app(['nodes'])\n"
    )
    assert "pip install 'prefect-builders[pandas]'" in result.stdout.splitlines()[0]
    assert "BuilderNode" in result.stdout
    assert "pip install 'prefect-builders[sklearn]'" in result.stderr


def test_another_package_adds_nodes_and_tags(tmp_path, monkeypatch, capsys):
    (tmp_path / "sonar_nodes.py").write_text(PLUGIN)
    (tmp_path / "radar_nodes.py").write_text("import radar_driver")
    (tmp_path / "lead_nodes.py").write_text(PLUGIN.replace("return Tags", "return "))
    (info := tmp_path / "sonar-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sonar\nVersion: 1.0\n")
    entries = ["[prefect_builders.nodes]", "sonar = sonar_nodes", "radar = radar_nodes"]
    (info / "entry_points.txt").write_text(os.linesep.join([*entries, "lead = lead_nodes"]))
    monkeypatch.syspath_prepend(tmp_path)
    app(["nodes", "sonar", "--json"])
    printed = capsys.readouterr()
    [node] = json.loads(printed.out)
    assert (node["name"], node["library"], node["type"]) == ("Sounding", "Sonar", "Input")
    assert [list(entry.values()) for entry in node["entries"]] == [
        ["parameter", "pings", "int, default 3", "How many to average."],
        ["output", "depth", "float", "In metres."],
        ["output", "noise", "list[float]", ""],
    ]
    assert "the radar nodes need radar_driver" in printed.err
    assert "Sounding._get_tags must return Tags" in printed.err
    with pytest.raises(ConfigurationError, match="'lidar' is no node or tag"):
        app(["nodes", "lidar"])


def test_the_reference_page_is_current(capsys):
    app(["nodes", "--markdown"])
    page = capsys.readouterr().out
    assert page == (ROOT / "docs/reference/nodes.md").read_text(), (
        "prefect-builders nodes --markdown"
    )
    assert "|  |\n" not in page, "a parameter or a variable has no description"


def test_any_estimator_is_fitted_and_predicts_as_it_does_directly():
    from sklearn.cluster import KMeans
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from prefect_builders.dataflow import SklearnFit, SklearnPredict, SklearnSplit

    table = pd.DataFrame({"x": range(40), "z": [0, 1] * 20, "y": ["low"] * 20 + ["high"] * 20})
    for estimator, target in [
        (make_pipeline(StandardScaler(), LogisticRegression()), "y"),
        (KMeans(2, random_state=0), None),
    ]:
        split, predict = SklearnSplit("split", stratify="y"), SklearnPredict("predict")
        fit, dataflow = SklearnFit("fit", estimator, target, ["x", "z"]), DataFlow("learn")
        dataflow.add_edges(
            [
                FunctionNode("table", lambda: table) @ "result" > split @ "dataset",
                split @ "train" > fit @ "dataset",
                split @ "test" > predict @ "dataset",
                fit @ "model" > predict @ "model",
            ]
        )
        dataflow.execute()
        assert not hasattr(estimator, "n_features_in_")
        assert split.test["y"].value_counts().tolist() == [5, 5]
        direct = estimator.fit(split.train[["x", "z"]], split.train["y"])
        assert list(predict.dataset["prediction"]) == list(direct.predict(split.test[["x", "z"]]))
