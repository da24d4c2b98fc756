"""A worker proves that it has its run's fingerprint, or the run stops and names what differs."""

import importlib
import pickle

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.engine.door import define
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.modes import decide
from prefect_builders.engine.module_state import parts
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.engine.steps.process import process
from prefect_builders.errors import OtherFingerprint
from prefect_builders.incremental.fingerprint import changes
from prefect_builders.loading.runnables import runnable_of
from prefect_builders.watch.watcher import Watcher
from prefect_builders.workers import Budget, ProcessPool, Supervision
from tests.support.project import importable, write
from tests.support.shop import column

FILES = {
    "shop/__init__.py": "",
    "shop/helpers.py": """
import functools
RATE = 2

def logged(function):
    seen = {}
    @functools.wraps(function)
    def wrapper(n):
        seen[n] = True
        return function(n)
    return wrapper

@logged
def scale(n):
    return n * RATE

class Base:
    def fee(self):
        return 0

class Rule(Base):
    pass
""",
    "shop/late.py": "def tidy(n):\n    return n + 0\n",
    "shop/plugins/__init__.py": "",
    "shop/plugins/one.py": "BONUS = 0\n",
    "tariff.py": "TAX = 0\n",
    "tariff.dist-info/METADATA": "Name: tariff\nVersion: 1.0\n",
    "tariff.dist-info/RECORD": "tariff.py,,\n",
    "rates.txt": "0",
    "shop/job.py": """
import importlib, os
from pathlib import Path
from prefect_builders import MapBuilder
from shop.helpers import Rule, scale

def check_out(when):
    \"""Change a file, as `git checkout` might at this moment.\"""
    order = Path(when)
    if order.exists():
        name, old, new = order.read_text().split("|")
        Path(name).write_text(Path(name).read_text().replace(old, new))
        order.unlink()

class Priced(MapBuilder):
    track = ["shop.plugins", Path("rates.txt")]

    def connect(self):
        check_out("before the workers start")
        super().connect()

    def unary_function(self, item):
        check_out("after the proof")
        import tariff
        from shop.late import tidy
        bonus = importlib.import_module("shop.plugins." + item["plugin"]).BONUS
        extra = Rule().fee() + tariff.TAX + bonus + int(os.getenv("SHOP_TIP", 0))
        return {"a": tidy(scale(item["a"])) + extra}
""",
}
CHANGES = {
    "function shop.helpers.scale": "shop/helpers.py|n * RATE|n * RATE * 50",
    "function shop.helpers.logged.wrapper": "shop/helpers.py|return function(n)|return 100",
    "class shop.helpers.Rule": "shop/helpers.py|pass|fee = lambda self: 100",
    "function shop.job.Priced.unary_function": "shop/job.py|+ extra|+ 100",
    "function shop.late.tidy": "shop/late.py|0|100",
    "tracked shop.plugins": "shop/plugins/one.py|0|100",
    "tracked rates.txt": "rates.txt|0|100",
    "version of tariff": "tariff.dist-info/METADATA|1.0|20.0",
}
HELPER = "function shop.helpers.scale"
RIGHT = {0: 0, 1: 2, 2: 4}


@pytest.fixture
def project(tmp_path, monkeypatch, sqlite):
    """Writes and imports a package, and gives a builder of its `Priced` class."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(changes, "_first_seen", {})
    source = sqlite("source", key="k")
    source.update([{"k": k, "a": k, "plugin": "one"} for k in RIGHT])

    def load(files=FILES, module="shop.job", **options):
        write(tmp_path, files)
        kind = importlib.import_module(module).Priced
        return kind(source, sqlite("target", key="k"), timeout=60, **options)

    with importable(tmp_path):
        yield load


def run(builder):
    return run_locally(builder, Options(workers=1, retries=0), Setting())


@pytest.mark.parametrize("part", CHANGES)
def test_a_file_that_changes_before_a_worker_starts_stops_the_run(project, tmp_path, part):
    builder = project()
    (tmp_path / "before the workers start").write_text(CHANGES[part])
    with pytest.raises(OtherFingerprint, match=f"It differs in: {part}. "):
        run(builder)
    assert builder.target.count() == 0


@pytest.mark.parametrize("part", ["tracked shop.plugins", "version of tariff"])
def test_so_does_one_that_changes_before_the_worker_imports_it(project, tmp_path, part):
    builder = project()
    (tmp_path / "after the proof").write_text(CHANGES[part])
    with pytest.raises(OtherFingerprint, match=f"It differs in: {part}. "):
        run(builder)
    assert builder.target.count() == 0


@pytest.mark.parametrize(
    ("when", "change"),
    [
        ("before the workers start", "shop/helpers.py|RATE = 2|RATE = 200"),
        ("before the workers start", "shop/helpers.py|import functools|import functools\n# new\n"),
        ("after the proof", CHANGES["function shop.late.tidy"]),
    ],
    ids=["a value", "a comment", "a module that the function imports"],
)
def test_a_worker_that_can_have_the_runs_code_goes_on(project, tmp_path, when, change):
    builder = project()
    importlib.import_module("shop.helpers").scale(9)  # which changes a closed-over dict
    (tmp_path / when).write_text(change)
    assert run(builder).ok
    assert column(builder.target, "a") == RIGHT


def test_the_workers_of_a_step_prove_it_too(project, tmp_path):
    builder = project()
    plan = prechunk(builder, Options(workers=1, chunks=1, retries=0), Setting(), 1)
    (tmp_path / "before the workers start").write_text(CHANGES[HELPER])
    report = process(builder, plan.run, 1)
    assert not report.ok
    assert HELPER in report.errors[0]
    assert builder.target.count() == 0


def test_a_watch_ends(project, tmp_path):
    builder = project()
    write(tmp_path, {"shop/helpers.py": FILES["shop/helpers.py"].replace("* RATE", "* 100")})
    watcher = Watcher(runnable_of(builder), Options(workers=1))
    with pytest.raises(OtherFingerprint, match=HELPER), watcher:
        watcher.wait(60)


def load_builder(context):
    return context.payload.name


def test_a_worker_on_another_machine_needs_the_same_environment(project, monkeypatch):
    pickled = decide(define(project()), Options()).pickled
    monkeypatch.setenv("SHOP_TIP", "1")
    here = ProcessPool(pickled, Budget(1))
    there = pickle.loads(pickle.dumps(here))  # as Dask sends it
    with there.lease() as worker, pytest.raises(OtherFingerprint, match="variable SHOP_TIP"):
        worker.call(load_builder, supervision=Supervision())
    with here.lease() as worker:
        assert worker.call(load_builder, supervision=Supervision()) == "Priced"
    here.close()


def package_with(values, result):
    job = f"""
import os, tempfile
from prefect_builders import MapBuilder
{values}

class Priced(MapBuilder):
    def unary_function(self, item):
        return {{"a": {result}}}
"""
    return {"shop/__init__.py": "", "shop/job.py": job}


def test_a_value_that_each_import_makes_anew_stops_the_run_by_name(project):
    builder = project(package_with("PROCESS = os.getpid()", "PROCESS"))
    with pytest.raises(ConfigurationError, match=r"shop.job.PROCESS differs each time.*untracked"):
        run(builder)


@pytest.mark.parametrize("declared", [{"untracked": ["PROCESS"]}, {"version": 1}])
def test_it_is_each_workers_own_if_it_does_not_count(project, declared):
    builder = project(package_with("PROCESS = os.getpid()", "PROCESS == os.getpid()"), **declared)
    run(builder)
    assert set(column(builder.target, "a").values()) == {True}


@pytest.mark.parametrize("size", [1, 2 * parts.SMALL])
def test_a_change_that_no_statement_spells_out_reaches_the_worker(project, size):
    builder = project(package_with("TABLE = []", "len(TABLE)"))
    grow = importlib.import_module("shop.job").TABLE.extend
    grow([n] for n in range(size))
    run(builder)
    assert set(column(builder.target, "a").values()) == {size}


def test_what_an_earlier_run_has_connected_is_not_missed(project):
    lazy = "CLIENT = None\ndef client():\n    global CLIENT\n    CLIENT = CLIENT or (n for n in [])"
    builder = project(package_with(lazy, "client() or 1"))
    builder.timeout = None
    builder.run()
    builder.timeout = 60
    assert builder.run(full=True).built == 3


ENGINE = "import sqlalchemy\nENGINE = sqlalchemy.create_engine('sqlite://', pool_recycle=5)"


def test_a_client_that_the_program_has_used_is_each_workers_own(project):
    builder = project(package_with(ENGINE, "ENGINE.name"))
    importlib.import_module("shop.job").ENGINE.connect().close()
    assert run(builder).built == 3


def test_a_client_whose_definition_has_changed_stops_the_run(project, tmp_path):
    builder = project(package_with(ENGINE, "ENGINE.name"))
    pool = ProcessPool(decide(define(builder), Options()).pickled, Budget(1))
    write(tmp_path, package_with(ENGINE.replace("5", "500"), "ENGINE.name"))
    with pool.lease() as worker, pytest.raises(ConfigurationError, match=r"shop\.job\.ENGINE"):
        worker.call(load_builder, supervision=Supervision())
    pool.close()


MODELS = """
from __future__ import annotations
from pydantic import BaseModel, TypeAdapter
from prefect_builders import MapBuilder

class Author(BaseModel):
    books: list[Book] = []

class Book(BaseModel):
    pages: int
    author: Author | None = None
    shelf: Shelf | None = None

class Shelf(BaseModel):
    books: list[Book] = []

AUTHORS = TypeAdapter(list[Author])

class Priced(MapBuilder):
    def unary_function(self, item):
        given = {"pages": 9, "author": {"books": [{"pages": str(2 * item["a"])}]}}
        [author] = AUTHORS.validate_python([Book(**given).model_dump()["author"]])
        return {"a": author.books[0].pages}
"""


@pytest.mark.parametrize("module", ["loose", "shop.job"])
def test_models_that_refer_to_each_other_work_in_a_worker(project, module):
    builder = project({"shop/__init__.py": "", module.replace(".", "/") + ".py": MODELS}, module)
    assert run(builder).ok
    assert column(builder.target, "a") == RIGHT
