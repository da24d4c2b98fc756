import os
import signal
import sys
import tempfile
import uuid

import pytest
from hypothesis import HealthCheck, settings

from prefect_builders.engine.template import second_load
from prefect_builders.incremental.reads import files_read
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore, SQLiteStore
from tests.support.clusters import ReplicaSet
from tests.support.project import forget_modules_in
from tests.support.servers import NO_ANALYTICS, Mongod, PrefectServer, find_mongod, free_port

# Set before Prefect is imported, so that no test reads the developer's profile or server.
HOME = tempfile.TemporaryDirectory(prefix="prefect-home-")
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
os.environ.update(NO_ANALYTICS, PREFECT_HOME=HOME.name)

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_unconfigure():
    HOME.cleanup()


def close_loaded_stores():
    """Close the clients that a command's process would close at its exit."""
    for builder, _ in second_load._loaders.values():
        for store in [*getattr(builder, "sources", ()), *getattr(builder, "targets", ())]:
            if isinstance(store, MongoStore):
                store.close()
    second_load._loaders.clear()


@pytest.fixture(scope="module", autouse=True)
def forget_loaded_projects(tmp_path_factory):
    """Keep what a process remembers of one test file's builders from the next test file.

    That is their folders on the path, their modules, their connections, and the files that their
    code has read.
    """
    before = list(sys.path)
    yield
    sys.path[:] = before
    forget_modules_in(tmp_path_factory.getbasetemp())
    close_loaded_stores()
    files_read._by_builder.clear()
    files_read._by_cache.clear()


@pytest.fixture(scope="session")
def needs_mongod():
    if not find_mongod():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs mongod: put it on PATH, or install micromamba or conda and run `make test`")


@pytest.fixture(scope="session")
def mongod(needs_mongod, tmp_path_factory):
    with Mongod(tmp_path_factory.mktemp("mongod"), "--wiredTigerCacheSizeGB", "1") as server:
        yield server


@pytest.fixture
def database(mongod):
    """The name of a database of this test's own."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    yield name
    with mongod.client() as client:
        client.drop_database(name)


@pytest.fixture
def mongo(mongod, database):
    """Makes MongoStores in this test's database: `mongo("items", key="k")`."""
    made = []

    def make(collection, **options):
        made.append(MongoStore(database, collection, mongod.host, mongod.port, **options))
        return made[-1]

    yield make
    for store in made:
        store.close()


@pytest.fixture(scope="session")
def replica_set(needs_mongod, tmp_path_factory):
    """A replica set of one member, which is enough for change streams."""
    with ReplicaSet(tmp_path_factory.mktemp("replica_set")) as cluster:
        yield cluster


@pytest.fixture
def replicated(replica_set):
    """Like `mongo`, but on the replica set: `replicated("items", key="k")`."""
    database, made = f"test_{uuid.uuid4().hex[:12]}", []

    def make(collection, **options):
        made.append(MongoStore(database, collection, uri=replica_set.uri, **options))
        return made[-1]

    yield make
    for store in made:
        store.close()
    with replica_set.client() as client:
        client.drop_database(database)


def _installed(prefix):
    if not prefix.exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {prefix.name}: install micromamba or conda, and run `make test`")


@pytest.fixture(scope="session")
def postgres_server():
    from tests.support import services

    _installed(services.POSTGRESQL)
    with services.Postgres("-c", "fsync=off") as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A connection to a PostgreSQL database of this test's own. `postgres.uri` leads there too."""
    name = postgres_server.new_database()
    with postgres_server.connect(name) as connection:
        connection.uri = postgres_server.uri(name)
        yield connection


@pytest.fixture(scope="session")
def opensearch():
    from tests.support import services

    _installed(services.OPENSEARCH)
    with services.OpenSearch() as server:
        yield server


@pytest.fixture
def dead_port():
    return free_port()


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    with PrefectServer(tmp_path_factory.mktemp("prefect")) as server:
        yield server


@pytest.fixture
def prefect(prefect_server, monkeypatch):
    """Points this process, and those that it starts, at the real Prefect server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api)
    with temporary_settings({PREFECT_API_URL: prefect_server.api}):
        yield prefect_server


@pytest.fixture
def sqlite(tmp_path):
    """Makes SQLiteStores in one file of this test's own: `sqlite("items", key="k")`."""
    made = []

    def make(collection, **options):
        made.append(SQLiteStore(tmp_path / "test.db", collection, **options))
        return made[-1]

    yield make
    for store in made:
        store.close()


@pytest.fixture(params=["memory", "json", "sqlite", "mongo"])
def any_store(request, tmp_path):
    """Makes stores of each kind in turn."""
    if request.param == "json":
        return lambda name, **kw: JSONStore(tmp_path / f"{name}.jsonl", read_only=False, **kw)
    return MemoryStore if request.param == "memory" else request.getfixturevalue(request.param)


@pytest.fixture
def calls(tmp_path):
    from tests.support.shop import Calls

    return Calls(tmp_path / "calls.log")
