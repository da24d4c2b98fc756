"""`FolderSource` on real files."""

import os
from pathlib import Path

import pytest

from prefect_builders import Lookup, MapBuilder
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import FolderSource, MemoryStore
from prefect_builders.testing import SourceContract


def fill(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(path)


def text_of(file):
    return {"text": file["content"].decode()}


class TestContract(SourceContract):
    @pytest.fixture
    def source(self, tmp_path):
        return FolderSource(tmp_path)

    def document(self, key_field, number, version=0):
        return {"path": f"é {number}.md", "content": f"version {version}".encode()}

    def write(self, source, document):
        (source.folder / document["path"]).write_bytes(document["content"])

    def remove(self, source, key):
        (source.folder / key).unlink()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.md", ["a.md", "link.md"]),
        ("**/*.md", ["a.md", "d/c.md", "d/e/f.md", "link.md"]),
        ("./d/**", ["d/c.md", "d/e/f.md"]),
        ("*/*/?.md", ["d/e/f.md"]),
        (".git/*", [".git/x.md"]),
    ],
)
def test_listing_and_fetching_agree_on_a_pattern(tmp_path, pattern, expected):
    folder = tmp_path / "docs"
    files = ["a.md", "b.txt", ".a.md", ".git/x.md", "d/c.md", "d/e/f.md", "../outside.md"]
    fill(folder, *files)
    (folder / "link.md").symlink_to("a.md")
    (folder / "broken.md").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe.md")
    source = FolderSource(folder, pattern)
    assert sorted(path for path, _ in source.revisions()) == expected
    others = ["link.md", "broken.md", "pipe.md", "loop/a.md", "d", "a.md/x.md", "\0.md", 7]
    asked = [*files, *others, "x" * 999 + ".md", str(tmp_path / "outside.md")]
    assert sorted(file["path"] for _, file in source.fetch_documents(asked)) == expected


def test_only_a_changed_file_is_read_even_if_its_date_is_put_back(tmp_path, monkeypatch):
    fill(tmp_path, "a.md", "b.md")
    target = MemoryStore(key="path")
    builder = MapBuilder.from_function(text_of, FolderSource(tmp_path), target)
    builder.run()
    before = (tmp_path / "a.md").stat()
    (tmp_path / "a.md").write_text("A.MD")
    os.utime(tmp_path / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    read = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    assert [builder.run().built, builder.run().built] == [1, 0]
    assert {path.name for path in read if path.parent == tmp_path} == {"a.md"}
    assert target.query_one({"path": "a.md"})["text"] == "A.MD"


def test_a_look_up_follows_its_file(tmp_path):
    fill(tmp_path, "a.md", "b.md")
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update([{"k": 1, "file": "a.md"}, {"k": 2, "file": "b.md"}])
    lookups = {"file": Lookup(FolderSource(tmp_path), on="file")}
    builder = MapBuilder.from_function(
        lambda _, file: text_of(file), source, target, lookups=lookups
    )
    builder.run()
    (tmp_path / "b.md").write_text("new")
    assert builder.run().built == 1
    assert target.distinct("text") == ["a.md", "new"]


def test_a_missing_folder_a_bad_name_and_a_bad_pattern_are_errors(tmp_path):
    def run(folder):
        MapBuilder.from_function(text_of, FolderSource(folder), MemoryStore(key="path")).run()

    with pytest.raises(ConfigurationError, match="does not exist"):
        run(tmp_path / "missing")
    with pytest.raises(ConfigurationError, match="cannot read"):
        list(FolderSource(tmp_path / "missing").fetch_documents(["a.md"]))
    (tmp_path / os.fsdecode(b"\xff.md")).touch()
    with pytest.raises(ConfigurationError, match="not UTF-8"):
        run(tmp_path)
    with pytest.raises(ConfigurationError, match="inside a folder"):
        FolderSource(tmp_path, "../*")
