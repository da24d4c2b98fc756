import pytest

from prefect_builders.stores import JSONStore, MemoryStore, SQLiteStore


@pytest.fixture(params=["mongo", "sqlite", "memory", "json"])
def make(request, tmp_path):
    """Makes empty stores of one back end: `make("items", key="k")`."""
    if request.param == "mongo":
        return request.getfixturevalue("mongo")
    return {
        "sqlite": lambda name, **options: SQLiteStore(tmp_path / "test.db", name, **options),
        "memory": MemoryStore,
        "json": lambda name, **options: JSONStore(tmp_path / f"{name}.json", False, **options),
    }[request.param]


@pytest.fixture
def store(make):
    return make("items", key="k")
