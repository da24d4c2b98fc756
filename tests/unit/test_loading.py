import json
import sys

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.deployments.loading import load

CODE = """\
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore

class Job(MapBuilder):
    def unary_function(self, item):
        return {"a": (7
            %item["a"])}

job = Job(MemoryStore(), MemoryStore(), chunk_size=7)
__builders__ = [job]
"""
YAML = """\
- '@module': prefect_builders
  '@class': CopyBuilder
  chunk_size: 7
  source: {'@module': prefect_builders.stores, '@class': MemoryStore}
  target: {'@module': maggma.stores, '@class': MemoryStore}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Notes"}, *code]})


@pytest.mark.parametrize(
    ("name", "text", "target"),
    [
        ("my-jobs.py", CODE, "my-jobs.py"),
        ("random.py", "\ufeff" + CODE.replace("\n", "\r\n"), "random.py"),
        ("jobs_module.py", CODE, "jobs_module:__builders__"),
        (
            "jobs.ipynb",
            notebook("%matplotlib inline\nfiles = !ls\nlen?", "%%bash\nls -l", CODE),
            "jobs.ipynb",
        ),
        ("spec.yaml", YAML, "spec.yaml"),
        ("spec.YML", "\ufeff" + YAML.replace("\n", "\r\n"), "spec.YML"),
    ],
    ids=["file", "windows file", "module", "notebook", "yaml", "windows yaml"],
)
def test_every_kind_of_file(tmp_path, name, text, target):
    (tmp_path / name).write_bytes(text.encode())
    (builder,) = load(target)
    assert builder.chunk_size == 7
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_notebooks_code_has_the_fingerprint_of_the_same_code_in_a_file(tmp_path):
    (tmp_path / "one.py").write_text(CODE)
    (tmp_path / "two.ipynb").write_text(notebook("x = 1", CODE))
    assert load("one.py:job").build_fingerprint() == load("two.ipynb:job").build_fingerprint()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("spec.json", '{\n"a": 1,\n}', r"spec.json, line \d"),
        ("spec.yaml", "a: 1\npassword: [hunter22\n", r"spec.yaml, line 3"),
        ("spec.yaml", "", 'needs "@module"'),
        ("spec.yaml", YAML.replace("CopyBuilder", "Nope"), "names Nope, which is not a builder"),
        ("spec.yaml", YAML.replace("chunk_size", "chunksize"), "chunksize"),
        ("job.py", "def broken(:", r"SyntaxError.*line 1"),
    ],
)
def test_broken_files_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigurationError, match=message) as caught:
        load(name)
    assert "hunter22" not in str(caught.value)
