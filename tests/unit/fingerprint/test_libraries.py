"""The versions of the libraries that the user's code names count."""

import sys

import numpy as np
import pymongo
import pytest
from bson import ObjectId

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.incremental.fingerprint import changes, fingerprint
from prefect_builders.stores import MemoryStore
from tests.support.project import fingerprint_in

JOB = """
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
{code}
job = MapBuilder.from_function(f, MemoryStore(), MemoryStore(), {options})
"""
LIBRARY = """
import inner
def tax(n): return n
class Model:
    def __init__(self): self.part = inner.Part()
"""
USES = {
    "a module": "import tariff\nf = lambda d: tariff.tax(d)",
    "a function": "from tariff import tax\nf = lambda d: tax(d)",
    "an object": "import tariff\nM = tariff.Model()\nf = lambda d: M",
    "a table of functions": "import tariff\nT = {'a': [tariff.tax]}\nf = lambda d: T",
    "a base class": "import tariff\nclass M(tariff.Model): pass\nf = lambda d: M()",
    "an import in the function": "def f(d):\n    import tariff\n    return tariff.tax(d)",
    "a namespace package": "def f(d):\n    from space.tariff import tax\n    return tax(d)",
    "a partial": "import functools, tariff\ng = functools.partial(tariff.tax)\nf = lambda d: g(d)",
}


@pytest.fixture
def digest(tmp_path_factory, monkeypatch):
    """Gives the digest that a new process would, with these versions installed."""

    def digest(code, tariff="1.0", inner="1.0", options=""):
        monkeypatch.setattr(changes, "_first_seen", {})
        monkeypatch.delitem(sys.modules, "space", raising=False)
        files = {
            "job.py": JOB.format(code=code, options=options),
            "tariff.py": LIBRARY,
            "space/tariff.py": LIBRARY,
            "inner.py": "class Part: pass",
            "tariff.dist-info/METADATA": f"Name: py-tariff\nVersion: {tariff}\n",
            "tariff.dist-info/RECORD": "tariff.py,,\nspace/tariff.py,,\n",
            "inner.dist-info/METADATA": f"Name: inner\nVersion: {inner}\n",
            "inner.dist-info/RECORD": "inner.py,,\n",
        }
        return fingerprint_in(tmp_path_factory.mktemp("site"), files, "job").digest

    return digest


@pytest.mark.parametrize("use", USES)
def test_an_upgrade_counts_but_not_that_of_the_librarys_own_dependency(digest, use):
    code = USES[use]
    assert digest(code, inner="2.0") == digest(code) != digest(code, tariff="2.0")


def test_a_library_that_the_builder_does_not_reach_does_not_count(digest):
    code = "import tariff\nf = lambda d: d"
    assert digest(code) == digest(code, tariff="2.0")


@pytest.mark.parametrize("use", ["a module", "an import in the function"])
@pytest.mark.parametrize(
    "options", ["untracked=['tariff']", "untracked=['py-tariff']", "version=1"]
)
def test_untracked_and_version_opt_out(digest, use, options):
    assert digest(USES[use], options=options) == digest(USES[use], tariff="2.0", options=options)


def test_a_builder_with_a_version_can_track_a_library(digest):
    code, options = USES["a module"], "version=1, track=['tariff']"
    assert digest(code, options=options) != digest(code, tariff="2.0", options=options)


def test_ours_and_pymongo_do_not_count():
    def function(doc):
        return np.mean, ObjectId, pymongo.ASCENDING, MemoryStore

    parts = fingerprint(MapBuilder.from_function(function, MemoryStore(), MemoryStore()), {}).parts
    assert [name for name in parts if name.startswith("version of")] == ["version of numpy"]


def test_a_library_that_counts_does_not_excuse_a_computed_import():
    def function(doc):
        return {"a": np.mean(__import__(doc["module"]).VALUES)}

    with pytest.raises(ConfigurationError, match="whose name it computes"):
        MapBuilder.from_function(function, MemoryStore(), MemoryStore()).run()
