"""Renames that no clash of keys shows, in files that are loaded and in scripts."""

import subprocess
import sys
from pathlib import Path

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND
from tests.support.shop import contents, docs
from tests.support.templates import total

ROOT = Path(__file__).parents[3]
LOW, HIGH = {"k": {"$lt": 2}}, {"k": {"$gt": 3}}


class Project:
    """Its `run` gives the error of running these builders from one program, or nothing."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "build.py"
        self.source, self.other, self.target = (
            SQLiteStore(folder / "x.db", name, key="k") for name in ("source", "other", "target")
        )
        self.source.update(docs())
        self.other.update([doc | {"k": doc["k"] + 10, "a": doc["a"] + 10} for doc in docs()])

    def text(self, builders):
        return (
            f"import os, sys; sys.path.append({str(ROOT)!r})\n"
            "from prefect_builders.stores import SQLiteStore\n"
            "from tests.support import templates\n"
            f"stores = [SQLiteStore({str(self.folder / 'x.db')!r}, name, key='k')"
            " for name in ('source', 'other', 'target')]\n"
            "source, other, target = stores\n"
            f"__builders__ = [{', '.join(f'templates.{each}' for each in builders)}]\n"
        )

    def script(self, builders, take_over):
        runs = f"assert all(each.run(take_over={take_over}).ok for each in __builders__)\n"
        return self.text(builders) + runs + "for store in stores: store.close()\n"

    def run(self, *builders, take_over=False):
        self.file.write_text(self.text(builders))
        try:
            assert all(each.run(take_over=take_over).ok for each in load(str(self.file)))
        except ConfigurationError as error:
            return str(error)
        return ""

    def close(self):
        for store in (self.source, self.other, self.target):
            store.close()


class Script(Project):
    def run(self, *builders, take_over=False):
        self.file.write_text(self.script(builders, take_over))
        command = [sys.executable, "-B", self.file.name]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else ""


@pytest.fixture
def project(request, tmp_path):
    made = getattr(request, "param", Project)(tmp_path)
    yield made
    made.close()


everywhere = pytest.mark.parametrize("project", [Project, Script], indirect=True)


@everywhere
def test_a_flat_map_with_a_new_name_and_new_code_is_refused(project):
    assert not project.run("Flat(source, target, name='old')")
    newer = "Flat(source, target, factor=2, name='newer')"
    assert "'old', which 'newer' is not listed with" in project.run(newer)
    assert not project.run(newer, take_over=True)
    assert total(project.target) == 42


@everywhere
def test_a_comment_with_the_old_name_hides_no_rename(project):
    assert not project.run(f"Map(source, target, name='v1', query={LOW})")
    assert "--take-over" in project.run(f"Map(source, target, name='v2', query={HIGH})  # was v1\n")


@everywhere
def test_a_new_name_with_a_query_that_jumps_is_refused(project):
    assert not project.run(f"Map(source, target, name='early', query={LOW})")
    late = f"Map(source, target, name='late', query={HIGH})"
    assert "documents of 'early', which" in project.run(late)
    assert total(project.target) == 3
    assert not project.run(late, take_over=True)
    assert total(project.target) == 11


@pytest.mark.parametrize("maker", ["Map", "Group", "Flat", "Join", "by_key"])
@pytest.mark.parametrize(
    ("source", "query", "expected"), [("source", HIGH, 11), ("other", None, 81)]
)
def test_a_rename_that_keeps_no_item_leaves_no_ghosts(project, maker, source, query, expected):
    assert not project.run(f"{maker}(source, target, name='early', query={LOW})")
    late = f"{maker}({source}, target, name='late', query={query})"
    assert "documents of 'early', which 'late' is not listed with" in project.run(late)
    assert not project.run(late, take_over=True)
    assert not project.run(late)
    assert total(project.target) == expected


@pytest.mark.parametrize("maker", ["Map", "Flat", "by_key"])
@pytest.mark.parametrize("names", [(None, None), ("early", "late")])
def test_a_builder_that_leaves_the_file_leaves_no_ghosts(project, maker, names):
    early = f"{maker}(source, target, name={names[0]!r}, query={LOW})"
    late = f"{maker}(source, target, name={names[1]!r}, query={HIGH})"
    assert [project.run(early), project.run(late, early)] == ["", ""]
    assert "--take-over" in project.run(late)
    assert total(project.target) == 14
    assert [project.run(late, take_over=True), project.run(late)] == ["", ""]
    assert total(project.target) == 11


@pytest.mark.parametrize("maker", ["Map", "Flat", "by_key"])
def test_one_of_two_listed_builders_is_replaced(project, maker):
    stays = f"{maker}(source, target, name='stays', query={{'k': 2}})"
    late = f"{maker}(source, target, name='late', query={HIGH})"
    assert not project.run(stays, f"{maker}(source, target, name='early', query={LOW})")
    assert "'early', which 'late' is not listed with" in project.run(stays, late)
    assert not project.run(stays, late, take_over=True)
    assert total(project.target) == 14


@pytest.mark.parametrize("maker", ["Map", "Flat", "by_key"])
def test_listed_namesakes_can_all_be_given_names(project, maker):
    assert not project.run(*(f"{maker}(source, target, query={{'g': {g}}})" for g in (0, 1)))
    before = contents(project.target)
    named = (f"{maker}(source, target, name='g{g}', query={{'g': {g}}})" for g in (0, 1))
    assert not project.run(*named)
    assert contents(project.target) == before


@pytest.mark.parametrize(
    "others",
    [
        "late",
        "others = {'late': late}; del late",
        "others = Pipeline([late]); del late",
        "others = builder_flow(late); del late",
    ],
)
def test_a_file_lists_all_the_builders_that_it_holds(project, others):
    late = f"Map(source, target, name='late', query={HIGH})"
    assert not project.run(late)
    text = project.text([f"Map(source, target, name='early', query={LOW})"])
    text += "from prefect_builders import builder_flow\n" * ("flow" in others)
    text += f"from prefect_builders.dataflow import Pipeline\nlate = templates.{late}\n{others}\n"
    project.file.write_text(text)
    assert load(str(project.file))[0].run().ok
    assert total(project.target) == 14


def test_a_builder_of_a_file_may_also_be_run_by_itself(project):
    early, late = (f"Map(source, target, name='{n}', query={q})" for n, q in [(1, LOW), (2, HIGH)])
    assert not project.run(early, late)
    for builder in (early, late, early):
        assert not Script.run(project, builder)
    assert total(project.target) == 14


@pytest.mark.parametrize("old", ["Map", "Flat", "by_key"])
@pytest.mark.parametrize("new", ["Map", "Flat", "by_key"])
def test_one_builder_replaces_several(project, old, new):
    thirds = [{"k": {"$in": [2 * n, 2 * n + 1]}} for n in range(3)]
    parts = [f"{old}(source, target, name='part {n}', query={thirds[n]})" for n in range(3)]
    assert not project.run(*parts)
    whole = f"{new}(source, target, name='whole', query={{'g': 1}})"
    assert "'part 0' and 'part 1' and 'part 2'" in project.run(whole)
    assert not project.run(whole, take_over=True)
    assert total(project.target) == 12
    assert project.target.sibling("_manifest", "owner").count() == 1


@pytest.mark.parametrize("maker", ["Map", "Flat"])
@pytest.mark.parametrize("names", [(None, None), ("even", "odd")])
def test_a_builder_that_is_widened_over_one_that_was_removed(project, maker, names):
    halves = [f"{maker}(source, target, name={names[g]!r}, query={{'g': {g}}})" for g in (0, 1)]
    assert not project.run(*halves)
    whole = f"{maker}(source, target, name={names[0]!r})"
    assert "--take-over" in project.run(whole)
    assert not project.run(whole, take_over=True)
    assert not project.run(whole)
    assert total(project.target) == 21


@pytest.mark.parametrize("maker", ["Map", "Flat", "by_key"])
def test_listed_namesakes_whose_windows_jump_each_take_over_their_own(project, maker):
    def halves(window):
        return [f"{maker}(source, target, query={window | {'g': g}})" for g in (0, 1)]

    assert not project.run(*halves({"k": {"$in": [0, 1]}}))
    later = halves({"k": {"$in": [4, 5]}})
    assert "--take-over" in project.run(*later)
    assert not project.run(*later, take_over=True)
    assert total(project.target) == 11


@pytest.mark.parametrize("maker", ["Map", "Flat"])
def test_a_builder_may_be_edited_as_it_moves_to_another_file(project, maker):
    assert not project.run(f"{maker}(source, target)")
    project.file = project.folder / "moved.py"
    assert not project.run(f"{maker}(source, target, factor=2)")
    assert total(project.target) == 42


def test_an_edited_builder_may_be_run_through_a_file_that_imports_it(project):
    assert not project.run("Flat(source, target)")
    project.file.write_text(project.text(["Flat(source, target, factor=2)"]))
    (project.folder / "pipeline.py").write_text("from build import __builders__")
    command = [COMMAND, "run", "--local", "pipeline.py"]
    subprocess.run(command, cwd=project.folder, check=True)
    assert total(project.target) == 42


@everywhere
def test_tenants_that_share_a_target_run_from_one_file(project, monkeypatch):
    tenant = "name='g' + os.environ['G'], query={'g': int(os.environ['G'])}, shares_target=True"
    for g in "010":
        monkeypatch.setenv("G", g)
        assert not project.run(f"Map(source, target, {tenant})")
    assert total(project.target) == 21


def test_the_readmes_source_in_memory_may_lose_a_document(tmp_path):
    program = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    for count in (100, 99):
        (tmp_path / "doubled.py").write_text(program.replace("range(100)", f"range({count})"))
        subprocess.run([COMMAND, "run", "--local", "doubled.py"], cwd=tmp_path, check=True)
    with SQLiteStore(tmp_path / "shop.db", "doubled", key="id") as doubled:
        assert total(doubled) == 2 * sum(range(99))
