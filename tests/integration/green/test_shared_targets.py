"""A target that was shared before `shares_target` stays shared. That release itself writes it."""

import os
import subprocess
import sys

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.incremental.manifest.listing import list_together
from prefect_builders.stores import SQLiteStore
from tests.support.releases import unpacked
from tests.support.templates import MAKERS, total

KINDS = ["map", "flat map", "map-reduce"]
PROGRAM = f"""
from prefect_builders.stores import SQLiteStore
from tests.support.shop import docs
from tests.support.templates import MAKERS

source = SQLiteStore("shop.db", "source", key="k")
source.update(docs())
for kind in {KINDS}:
    for target, count in [("shared", 2), ("alone", 1)]:
        for k in range(count):
            with SQLiteStore("shop.db", f"{{target}} {{kind}}", key="k") as store:
                assert MAKERS[kind](source, store, name=f"k{{k}}", query={{"k": k}}).run().ok
source.close()
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    unpacked("0.2.0", folder, "tests/__init__.py", "tests/support")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def stores(written, kind):
    """The file is put back afterwards, in the place whose address its manifests hold."""
    kept = {path: path.read_bytes() for path in written.glob("shop.db*")}
    names = {"source": "source", "shared": f"shared {kind}", "alone": f"alone {kind}"}
    opened = {role: SQLiteStore(written / "shop.db", name, key="k") for role, name in names.items()}
    yield opened
    for store in opened.values():
        store.close()
    for path in written.glob("shop.db*"):
        path.unlink()
    for path, content in kept.items():
        path.write_bytes(content)


@pytest.fixture
def tenant(stores, kind):
    def make(k, target="shared", **settings):
        settings = {"name": f"k{k}", "query": {"k": k}} | settings
        builder = MAKERS[kind](stores["source"], stores[target], **settings)
        list_together([builder])  # as a file of its own does
        return builder

    return make


def test_its_builders_go_on_and_may_be_edited(tenant, stores):
    assert all(tenant(k).run().ok for k in (0, 1, 0, 1))
    assert tenant(0, factor=10).run().ok
    assert tenant(1, query={"k": 5}).run().ok
    assert total(stores["shared"]) == 16


def test_its_builders_may_declare_it_one_at_a_time(tenant, stores):
    for _ in range(2):
        assert tenant(0, shares_target=True).run().ok
        assert tenant(1).run().ok
    assert total(stores["shared"]) == 3


def test_one_of_its_builders_may_be_renamed(tenant, stores):
    tenant(0).run()
    assert tenant(0, name="renamed").run().built == 0
    assert tenant(1).run().ok
    assert total(stores["shared"]) == 3


def test_a_new_builder_must_declare_it(tenant, stores):
    with pytest.raises(ConfigurationError, match="shares_target=True"):
        tenant(2).run()
    assert tenant(2, shares_target=True).run().ok
    assert all(tenant(k).run().ok for k in (0, 1))
    assert total(stores["shared"]) == 6


def test_once_they_are_listed_together_the_list_decides(tenant):
    both = [tenant(0), tenant(1)]
    list_together(both)
    assert all(builder.run().ok for builder in both)
    with pytest.raises(ConfigurationError, match="'k1', which 'k0' is not listed with"):
        tenant(0).run()


def test_a_target_that_had_one_builder_is_not_shared(tenant):
    with pytest.raises(ConfigurationError, match="run the older first"):
        tenant(1, "alone", shares_target=True).run()
