import json
import sys

import pytest
from monty.serialization import dumpfn

from prefect_builders import ConfigurationError
from prefect_builders.loading.files import load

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


@pytest.mark.parametrize("name", ["spec.json", "spec.json.gz", "spec.json.bz2", "spec.json.xz"])
def test_what_monty_dumps(name):
    from maggma.builders import CopyBuilder
    from maggma.stores import MemoryStore

    dumpfn([CopyBuilder(MemoryStore(each), MemoryStore("copy")) for each in "ab"], name)
    assert [builder.source.collection_name for builder in load(name)] == ["a", "b"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("! pip list\n!./fetch.sh \\\n  --all\n?len\na, b = !ls\nvalue = 1", 1),
        ("%%time\nif True:\n    !echo it's\n    value = %time 2", 2),
        ("%pip list\nvalue = (7\n  %len('abcd'))", 3),
        ("%pip list\nvalue = '''\n%d'''", "\n%d"),
        ("  value = 4\n  display(value)", 4),
    ],
)
def test_only_ipythons_own_lines_are_skipped(tmp_path, cell, value):
    (tmp_path / "cells.ipynb").write_text(notebook(cell))
    assert load("cells.ipynb:value") == value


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
        ("spec.yaml", "password: !hunter22", "line 1.*Put quotes"),
        ("spec.yaml", "password: *hunter22", "line 1.*Put quotes"),
        ("spec.yaml", "since: 2020-13-01", r"spec.yaml: month must be in 1..12.*\.$"),
        ("spec.txt", '{"password": "hunter22", "uri": null}', 'needs "@module"'),
        ("spec.yaml", YAML.replace("MemoryStore", "Nope"), "names Nope, which is not in"),
        ("spec.yaml", YAML.replace("maggma.stores", "absent"), "No module named 'absent'"),
        ("spec.yaml", YAML.replace("maggma.stores", "__main__"), "the script that wrote it"),
        ("spec.yaml", YAML + "  delete_orphans: no", "delete_orphans of CopyBuilder is the text"),
        ("job.ipynb", "{}", "is not a notebook"),
        ("job.py", "dict(password='hunter22', host=HOST)", r'HOST.*\n.*job.py", line 1'),
        ("spec.yaml", YAML.replace("chunk_size", "chunksize"), "chunksize"),
        ("job.py", "def broken(:", r"SyntaxError.*line 1"),
    ],
)
def test_broken_files_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigurationError, match=message) as caught:
        load(name)
    assert "hunter22" not in str(caught.value)
