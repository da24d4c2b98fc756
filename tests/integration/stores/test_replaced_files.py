"""A SQLite file that is replaced while it is open, in the ways that people do it."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from prefect_builders import CopyBuilder
from prefect_builders.engine.options import Options
from prefect_builders.errors import FileReplaced
from prefect_builders.stores import SQLiteStore
from prefect_builders.watch.watcher import Watcher
from tests.support.servers import wait_for


def documents(count, text):
    return [{"k": k, "text": text * 100, "last_updated": 1} for k in range(count)]


def held(path, collection="items"):
    """What another process finds in the file, which must be whole."""
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with SQLiteStore(path, collection, key="k") as store:
        return store.count(), {doc["text"][:3] for doc in store.query()}


def copy_over(new, path):
    """In another process, because closing a file drops this process's SQLite locks on it."""
    subprocess.run(["cp", new, path], check=True)


@pytest.fixture
def new(tmp_path):
    with SQLiteStore(tmp_path / "new.db", "items", key="k") as store:
        store.update(documents(300, "new"))
    return store.path


@pytest.mark.parametrize("replace", [shutil.move, copy_over])
def test_a_watch_stops_and_the_new_file_is_whole(sqlite, new, replace):
    source, target = sqlite("items", key="k"), sqlite("copy", key="k")
    source.update(documents(20, "old"))
    with Watcher(CopyBuilder(source, target), Options(workers=1)) as watcher:
        wait_for(lambda: watcher.wait(0) or target.count() == 20)
        wait_for(lambda: watcher.wait(0) or watcher.snapshots()[0].report)
        for store in (source, target):
            store._database.rest()  # An idle watch does this within a second.
        replace(new, source.path)
        with pytest.raises(FileReplaced, match=r"test\.db was replaced while it was open"):
            watcher.wait(60)
    assert held(source.path) == (300, {"new"})
    assert CopyBuilder(source, target).run().built == 300


def test_a_watch_goes_on_through_a_restore_by_sqlite(sqlite, new):
    source, target = sqlite("items", key="k"), sqlite("copy", key="k")
    source.update(documents(20, "old"))
    restore = "import sqlite3, sys; a, b = map(sqlite3.connect, sys.argv[1:]); a.backup(b)"
    with Watcher(CopyBuilder(source, target), Options(workers=1, retry_delay=0.2)) as watcher:
        wait_for(lambda: watcher.wait(0) or watcher.snapshots()[0].report)
        subprocess.run([sys.executable, "-c", restore, new, source.path], check=True)
        wait_for(lambda: watcher.wait(0) or target.count() == 300)
    assert held(source.path, "copy") == (300, {"new"})


def test_no_write_goes_to_a_file_that_was_moved_aside_and_none_is_lost(sqlite, new, tmp_path):
    store = sqlite("items", key="k")
    store.update(documents(20, "old"))
    store.path.rename(tmp_path / "old.db")
    new.rename(store.path)
    with pytest.raises(FileReplaced):
        store.update(documents(1, "bad"))
    assert held(store.path) == (300, {"new"})
    assert held(tmp_path / "old.db") == (20, {"old"})


def test_closing_leaves_no_log_beside_another_file(sqlite, new):
    store = sqlite("items", key="k")
    store.update(documents(20, "old"))
    new.rename(store.path)
    store.close()
    assert held(store.path) == (300, {"new"})


def test_the_log_that_came_with_the_new_file_is_left_alone(sqlite, tmp_path):
    store = sqlite("items", key="k")
    store.update(documents(20, "old"))
    with SQLiteStore(tmp_path / "live.db", "items", key="k") as live:
        live.update(documents(5, "new"))
        for suffix in ("", "-wal"):
            copy_over(f"{live.path}{suffix}", tmp_path / "staged")
            (tmp_path / "staged").rename(f"{store.path}{suffix}")
    store.close()
    assert held(store.path) == (5, {"new"})


def test_another_writers_checkpoint_is_no_replacement(sqlite):
    store, other = sqlite("items", key="k"), sqlite("items", key="k")
    store.update(documents(1, "old"))
    store.feed().wait(store.feed().now(), 0)
    other.update(documents(50, "new"))
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    store.connect()
    assert store.count() == 50
