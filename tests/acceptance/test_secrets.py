"""Logins given as blocks, as variables and as text, against a mongod that asks for one."""

import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from urllib.parse import quote_plus

import psutil
import pytest
from prefect.blocks.system import Secret

from prefect_builders import (
    BuildFailed,
    ConfigurationError,
    MongoDBCredentials,
    builder_flow,
    deploy,
)
from prefect_builders.loading.files import load
from prefect_builders.stores import BlockSecret, MongoStore
from tests.support.operating import Api, Project, poll, pool_worker, unique
from tests.support.servers import Mongod

MARK = "Zq7xKw"  # in every password, however it is quoted
FIRST, SECOND = f"first/{MARK}@1", f"second {MARK}&2"
CARELESS = """
class Careless(Shuffled):
    def process_item(self, item):
        if item["k"] == 1:
            password = os.environ["SHOP_PASSWORD"]
            self.logger.warning("logging in with %s", password)
            raise RuntimeError(f"could not use {password}")
        return super().process_item(item)


class CarelessMap(Multiply):
    def unary_function(self, item):
        raise RuntimeError(f"could not use {os.environ['SHOP_PASSWORD']}")


careless = Careless(store("items"), store("shuffled"))
careless_map = CarelessMap(store("items"), store("doubled"))
"""


@pytest.fixture(scope="module")
def guarded(needs_mongod, tmp_path_factory):
    with Mongod(tmp_path_factory.mktemp("auth"), "--auth") as server:
        with server.client() as client:
            client.admin.command("createUser", "root", pwd="root-login", roles=["root"])
        yield server


@pytest.fixture
def shop(guarded):
    """A database with 12 items, and the user ann."""
    with guarded.client(username="root", password="root-login") as client:
        database = client[unique("shop")]
        database.command("createUser", "ann", pwd=FIRST, roles=["readWrite"])
        database.items.insert_many([{"k": k, "n": k, "last_updated": 1} for k in range(12)])
        yield database


@pytest.fixture
def api(prefect, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with closing(Api(prefect)) as api:
        yield api


def assert_nowhere(api, shop, *texts):
    """Search every table of Prefect's database, the server's log, and all of MongoDB."""
    with closing(sqlite3.connect(api.server.home / "prefect.db")) as database:
        dump = "\n".join(database.iterdump())
    assert 'INSERT INTO "log"' in dump
    documents = [list(shop[name].find()) for name in shop.list_collection_names()]
    for text in (dump, api.server.log.read_text(), repr(documents), *texts):
        assert MARK not in text, text[max(0, text.find(MARK) - 300) :][:400]


def arguments_under(service):
    lines = []
    for process in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            lines += process.cmdline()
    return " ".join(lines)


def test_a_rotated_block_needs_no_redeploy(api, guarded, shop, tmp_path):
    name = unique("shop")
    login = {"host": guarded.host, "port": guarded.port, "username": "ann"}
    MongoDBCredentials(**login, password=FIRST).save(name)
    block = f"BlockSecret('mongodb-credentials/{name}')"
    project = Project(
        tmp_path, store=f"MongoStore({shop.name!r}, name, credentials={block}, key='k')"
    )
    pool = api.pool()
    [made] = deploy("shop.py", pool=pool, source=project.code, workers=1)
    shop.command("updateUser", "ann", pwd=SECOND)
    with pool_worker(api.server, pool, tmp_path) as worker:
        refused = api.ending(api.start(made.id))
        assert (refused["type"], "refused the login" in refused["message"]) == ("FAILED", True)

        MongoDBCredentials(**login, password=SECOND).save(name, overwrite=True)
        (tmp_path / "hold").touch()
        run = api.start(made.id)
        poll(project.seen)
        arguments = arguments_under(worker)
        (tmp_path / "hold").unlink()
        api.completes(run)
        poll(lambda: api.events(project.name))
    assert shop.doubled.count_documents({}) == 12
    assert "prefect_builders.workers" in arguments
    assert_nowhere(api, shop, arguments, worker.log.read_text())


@pytest.mark.parametrize(
    ("login", "builder"),
    [
        ("MongoStore({db!r}, name, {host!r}, {port}, 'ann', {password!r}, key='k')", "careless"),
        ("MongoURIStore({uri!r}, name, key='k')", "careless_map"),
        (
            "MongoStore({db!r}, name, {host!r}, {port}, 'ann', "
            "EnvSecret('SHOP_PASSWORD'), key='k')",
            "careless_map",
        ),
        ("MongoURIStore(BlockSecret('secret/{db}'), name, key='k')", "careless"),
    ],
    ids=["text", "uri", "variable", "secret block"],
)
def test_a_password_is_never_shown(api, guarded, shop, tmp_path, monkeypatch, login, builder):
    monkeypatch.setenv("SHOP_PASSWORD", FIRST)
    monkeypatch.setattr("prefect_builders.stores.secrets._seen", set())  # as in a new process
    uri = f"mongodb://ann:{quote_plus(FIRST)}@{guarded.host}:{guarded.port}/{shop.name}"
    Secret(value=uri).save(shop.name)
    values = {"host": guarded.host, "port": guarded.port, "password": FIRST, "uri": uri}
    project = Project(tmp_path, CARELESS, store=login.format(db=shop.name, **values))
    builder = load(f"{project.code / 'shop.py'}:{builder}")
    flow = builder_flow(builder, workers=1, chunks=2, retries=0)
    state = flow(return_state=True)
    with pytest.raises(BuildFailed, match=r"could not use \*{8}") as failure:
        state.result()
    poll(lambda: api.events(builder.name))
    run = str(state.state_details.flow_run_id)
    poll(lambda: any(line.startswith("Finished in state Failed") for line in api.logs(run)))
    report, store = failure.value.report, builder.sources[0]
    shown = [report.failures, report.errors, store, store.name, store.as_dict(), builder.as_dict()]
    assert_nowhere(api, shop, repr(shown), repr(flow.parameters))


def test_prefect_block_register_finds_the_block(api, tmp_path):
    done = Project(tmp_path).run("prefect", "block", "register", "-m", "prefect_builders")
    assert "Successfully registered 1 block" in done.stdout
    assert api.get("block_types/slug/mongodb-credentials")["name"] == "MongoDB Credentials"


def test_importing_the_package_does_not_import_prefect():
    code = "import sys, prefect_builders.loading.files; sys.exit('prefect' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_mistakes_with_blocks(prefect):
    for slug, problem in [("secret/absent", "has no block"), ("json/x", "cannot use a json block")]:
        with pytest.raises(ConfigurationError, match=problem):
            MongoStore("shop", "items", credentials=BlockSecret(slug)).connect()
    with pytest.raises(ValueError, match="Give a connection string as uri") as refusal:
        MongoDBCredentials(host=f"mongodb://ann:{MARK}@localhost")
    block = MongoDBCredentials(uri=MARK, password=MARK, mongoclient_kwargs={"password": MARK})
    assert MARK not in f"{refusal.value} {block!r} {block.model_dump_json()}"
