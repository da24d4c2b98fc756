"""The worker that a command starts before it knows what the worker will hold."""

import os
from contextlib import closing

import psutil
import pytest

from prefect_builders.workers import Budget, PickledPayload, ProcessPool, Supervision
from prefect_builders.workers.spare import spare_ready


def children():
    return {child.pid for child in psutil.Process().children()}


def ask_a_worker():
    def surroundings(context):
        return os.getpid(), os.getcwd(), os.environ.get("SHOP_REGION")  # noqa: PTH109

    with closing(ProcessPool(PickledPayload(None), Budget(1))) as pool, pool.lease() as worker:
        return worker.call(surroundings, supervision=Supervision())


def test_the_first_pool_gets_the_spare():
    before = children()
    with spare_ready():
        [spare] = children() - before
        assert ask_a_worker()[0] == spare


def test_a_spare_that_nobody_needed_ends():
    before = children()
    with spare_ready():
        [spare] = children() - before
    assert not psutil.pid_exists(spare)


@pytest.mark.parametrize("change", ["folder", "variable"])
def test_a_spare_from_other_surroundings_is_not_used(change, tmp_path, monkeypatch):
    with spare_ready():
        if change == "folder":
            monkeypatch.chdir(tmp_path)
        else:
            monkeypatch.setenv("SHOP_REGION", "north")
        _, folder, region = ask_a_worker()
    assert folder == os.getcwd()  # noqa: PTH109
    assert region == os.environ.get("SHOP_REGION")
