"""A rename that no clash of keys shows, in each of the places where users make builders."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from prefect_builders import ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND
from tests.support.shop import docs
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
    arguments = ("build.py",)

    def run(self, *builders, take_over=False):
        self.file.write_text(self.script(builders, take_over))
        command = [sys.executable, "-B", *self.arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else ""


class Module(Script):
    arguments = ("-m", "build")


class Notebook(Project):
    def __init__(self, folder):
        super().__init__(folder)
        self.cell = "first"
        self.kernel, self.client = start_new_kernel(cwd=folder)

    def run(self, *builders, take_over=False):
        content = {"code": self.script(builders, take_over), "silent": False}
        request = self.client.session.msg(
            "execute_request", content, metadata={"cellId": self.cell}
        )
        self.client.shell_channel.send(request)
        while True:
            reply = self.client.get_shell_msg(timeout=120)
            if reply["parent_header"]["msg_id"] == request["header"]["msg_id"]:
                return reply["content"].get("evalue", "") or reply["content"].get("ename", "")

    def close(self):
        super().close()
        self.client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


@pytest.fixture
def project(request, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    made = getattr(request, "param", Project)(tmp_path)
    yield made
    made.close()


everywhere = pytest.mark.parametrize("project", [Project, Script, Module, Notebook], indirect=True)


@everywhere
def test_a_flat_map_with_a_new_name_and_new_code_is_refused(project):
    assert not project.run("Flat(source, target, name='old')")
    newer = "Flat(source, target, factor=2, name='newer')"
    assert "'old' built from the same source" in project.run(newer)
    assert not project.run(newer, take_over=True)
    assert total(project.target) == 42
    assert not project.run(newer, "Flat(source, target, name='second')")
    assert total(project.target) == 63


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
    assert "documents of 'early', which build.py no longer has" in project.run(late)
    assert not project.run(late, take_over=True)
    assert not project.run(late)
    assert total(project.target) == expected


def test_the_old_documents_stay_once_both_builders_were_listed(project):
    early, late = (f"Map(source, target, name='{n}', query={q})" for n, q in [(1, LOW), (2, HIGH)])
    assert [project.run(early), project.run(early, late), project.run(late)] == ["", "", ""]
    assert total(project.target) == 14


def test_a_script_that_runs_the_builder_too_does_not_hide_a_rename_in_its_file(project):
    early = f"Map(source, target, name='early', query={LOW})"
    assert not project.run(early)
    (project.folder / "other.py").write_text(project.script([early], take_over=False))
    subprocess.run([sys.executable, "other.py"], cwd=project.folder, check=True)
    assert "no longer has" in project.run(f"Map(source, target, name='late', query={HIGH})")


@pytest.mark.parametrize("old", ["Map", "Flat"])
@pytest.mark.parametrize("new", ["Map", "Flat"])
def test_one_builder_replaces_several(project, old, new):
    thirds = [{"k": {"$in": [2 * n, 2 * n + 1]}} for n in range(3)]
    parts = [f"{old}(source, target, name='part {n}', query={thirds[n]})" for n in range(3)]
    assert not project.run(*parts)
    whole = f"{new}(source, target, name='whole', query={{'g': 1}})"
    assert "'part 0' and 'part 1' and 'part 2'" in project.run(whole)
    assert not project.run(whole, take_over=True)
    assert total(project.target) == 12
    assert project.target.sibling("_manifest", "owner").distinct("name") == ["whole"]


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


def test_a_flat_map_can_move_beside_the_documents_of_one_that_was_removed(project):
    def moving(first):
        return f"Flat(source, target, name='moving', query={{'k': {{'$gte': {first}}}}})"

    assert not project.run(moving(0), "Flat(source, target, factor=10, name='removed')")
    assert not project.run(moving(5))
    assert total(project.target) == 216


@pytest.mark.parametrize("maker", ["Map", "Flat", "by_key"])
def test_listed_namesakes_whose_windows_jump_each_take_over_their_own(project, maker):
    def halves(window):
        return [f"{maker}(source, target, query={window | {'g': g}})" for g in (0, 1)]

    assert not project.run(*halves({"k": {"$in": [0, 1]}}))
    later = halves({"k": {"$in": [4, 5]}})
    assert "--take-over" in project.run(*later)
    assert not project.run(*later, take_over=True)
    assert total(project.target) == 11


@pytest.mark.parametrize(
    "second",
    ["Flat(source, target, factor=2)", f"Flat(source, target, query={LOW})"],
)
def test_a_default_name_in_another_file_could_be_a_second_builder(project, second):
    assert not project.run("Flat(source, target)")
    project.file = project.folder / "second.py"
    assert "name=" in project.run(second)
    assert total(project.target) == 21
    assert not project.run(second, take_over=True)
    project.file = project.folder / "build.py"
    assert "name=" in project.run("Flat(source, target)")


def test_groups_by_other_properties_in_another_file_could_be_a_second_builder(project):
    assert not project.run("Group(source, target, by='g')")
    project.file = project.folder / "second.py"
    assert "that build.py made" in project.run("Group(source, target, by='a')")


def test_a_builder_may_move_to_another_file_and_be_edited_there(project):
    assert not project.run("Flat(source, target)")
    project.file = project.folder / "moved.py"
    assert [project.run(f"Flat(source, target, factor={n})") for n in (1, 2)] == ["", ""]
    assert total(project.target) == 42


def test_a_map_that_is_edited_as_it_moves_still_makes_the_same_documents(project):
    assert not project.run("Map(source, target)")
    project.file = project.folder / "moved.py"
    assert not project.run("Map(source, target, factor=2)")
    assert total(project.target) == 42


def test_an_edited_builder_may_be_run_through_a_file_that_imports_it(project):
    assert not project.run("Flat(source, target)")
    project.file.write_text(project.text(["Flat(source, target, factor=2)"]))
    (project.folder / "pipeline.py").write_text("from build import __builders__")
    command = [COMMAND, "run", "--local", "pipeline.py"]
    subprocess.run(command, cwd=project.folder, check=True)
    assert total(project.target) == 42


@pytest.mark.parametrize("project", [Project, Script], indirect=True)
def test_names_from_the_environment_are_different_builders(project, monkeypatch):
    tenant = "Map(source, target, name='g' + os.environ['G'], query={'g': int(os.environ['G'])})"
    for g in "01":
        monkeypatch.setenv("G", g)
        assert not project.run(tenant)
    assert total(project.target) == 21


@pytest.mark.parametrize("project", [Script], indirect=True)
def test_another_default_name_over_the_same_source_needs_a_name_or_take_over(project):
    assert not project.run(f"Map(source, target, query={LOW})")
    project.file, project.arguments = project.folder / "moved.py", ["moved.py"]
    assert "give it a name=" in project.run(f"Join(source, target, query={HIGH})")
    assert not project.run(f"Join(source, target, query={HIGH}, name='second')")
    assert total(project.target) == 14


def test_a_script_runs_its_unnamed_builders_one_after_the_other(project):
    lines = [
        f"templates.{m}(source, target, query={q}).run()" for m, q in [("Map", LOW), ("Join", HIGH)]
    ]
    project.file.write_text(project.text([]) + "\n".join(lines))
    runpy.run_path(str(project.file))
    assert total(project.target) == 14


@pytest.mark.parametrize("project", [Notebook], indirect=True)
def test_named_flat_maps_in_two_cells_are_both_kept(project):
    for factor, project.cell in enumerate(["first", "second"], 1):
        assert not project.run(f"Flat(source, target, factor={factor}, name='{project.cell}')")
    assert total(project.target) == 63
