"""MongoDB servers with logins, with TLS, with short-lived cursors, and killed."""

import ipaddress
import os
import pickle
import signal
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pymongo.errors import InvalidOperation

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import (
    BlockSecret,
    EnvSecret,
    MongoStore,
    MongoURIStore,
    secrets,
)
from prefect_builders.stores.mongo import connection as mongo_connection
from prefect_builders.stores.mongo.connector import anonymous
from tests.support.servers import Mongod, wait_for

PASSWORD = "s3cret/p@ss"

pytestmark = pytest.mark.usefixtures("needs_mongod")


@pytest.fixture(scope="module")
def guarded(needs_mongod, tmp_path_factory):
    with Mongod(tmp_path_factory.mktemp("auth"), "--auth") as server:
        with server.client() as client:
            client.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        with server.client(username="root", password=PASSWORD) as client:
            client.shop.command("createUser", "ann", pwd=PASSWORD, roles=["readWrite"])
            client.shop.command("createUser", "reader", pwd=PASSWORD, roles=["read"])
            client.shop.items.insert_one({"k": 1})
        yield server


def items(server, *login, **options):
    return MongoStore("shop", "items", server.host, server.port, *login, key="k", **options)


def test_ways_to_log_in(guarded, monkeypatch):
    uri = f"mongodb://ann:s3cret%2Fp%40ss@{guarded.host}:{guarded.port}/shop"
    monkeypatch.setenv("SHOP_URI", uri)
    for store in [
        items(guarded, "ann", PASSWORD),
        items(guarded, "root", PASSWORD, auth_source="admin"),
        MongoURIStore(uri, "items"),
        MongoURIStore(EnvSecret("SHOP_URI"), "items"),
    ]:
        with store:
            assert (store.name, store.count()) == ("shop.items", 1)
            assert pickle.loads(pickle.dumps(store.sibling("ledger", "id"))).count() == 0


def test_a_whole_login_from_a_block(guarded, monkeypatch):
    login = {"host": guarded.host, "port": guarded.port, "username": "ann", "password": PASSWORD}
    monkeypatch.setattr(secrets, "read_block", {"mongodb-credentials/shop": login}.get)
    block = BlockSecret("mongodb-credentials/shop")
    with MongoStore("shop", "items", credentials=block) as store:
        assert (store.count(), store.identity) == (1, items(guarded).identity)
        assert PASSWORD not in str(store.as_dict())


@pytest.mark.parametrize(
    ("login", "problem"), [(("ann", "wrong-one"), "refused the login"), ((), "needs a login")]
)
def test_a_refused_login(guarded, login, problem):
    with pytest.raises(StoreConfigurationError, match=problem) as failure:
        items(guarded, *login).connect()
    assert "wrong-one" not in "".join(traceback.format_exception(failure.value))


def test_a_login_is_told_from_none(guarded):
    with guarded.client() as bare, guarded.client(username="root", password=PASSWORD) as root:
        assert (anonymous(bare), anonymous(root)) == (True, False)


def test_a_reader_can_plan_but_not_write(guarded):
    with items(guarded, "reader", PASSWORD) as store:
        store.prepare(["k", "last_updated"])
        assert not store.ensure_index("k")
        assert list(store.scan("k", [])) == [{"k": 1}]
        with pytest.raises(StoreConfigurationError, match="needs a login that may do this"):
            store.update({"k": 2})


def test_a_rotated_password_is_read_at_the_next_connection(guarded, monkeypatch):
    store = items(guarded, "ann", EnvSecret("SHOP_PASSWORD"))
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    with store:
        monkeypatch.setenv("SHOP_PASSWORD", "rotated-one")
    with pytest.raises(StoreConfigurationError, match="refused the login"):
        store.connect()


def test_a_connected_store_takes_its_password_to_a_worker(guarded, monkeypatch):
    environment = dict(os.environ)
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    code = (
        "import pickle, sys; from prefect_builders.stores.secrets import redact;"
        "store = pickle.load(sys.stdin.buffer);"
        f"print(redact({PASSWORD!r}), store.count(), store.password)"
    )
    with items(guarded, "ann", EnvSecret("SHOP_PASSWORD")) as store:
        sent = pickle.dumps(store)
    output = subprocess.check_output([sys.executable, "-c", code], input=sent, env=environment)
    assert output == b"******** 1 EnvSecret(variable='SHOP_PASSWORD')\n"


def write_certificate(path, subject="CN=test"):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string(subject), datetime.now(UTC)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + private)
    return str(path)


def test_tls(tmp_path):
    pem = write_certificate(tmp_path / "server.pem")
    options = ["--tlsMode", "requireTLS", "--tlsCertificateKeyFile", pem, "--tlsCAFile", pem]
    with Mongod(tmp_path, *options) as server:
        trusting = {"tls": True, "tlsCAFile": pem, "tlsCertificateKeyFile": pem}
        with items(server, mongoclient_kwargs=trusting) as store:
            store.update({"k": 1})
            assert store.count() == 1
        with pytest.raises(StoreConfigurationError, match="certificate is not trusted"):
            items(
                server, mongoclient_kwargs={"tls": True, "serverSelectionTimeoutMS": 1500}
            ).connect()


def test_a_login_by_certificate_may_name_its_user(tmp_path):
    server_pem = write_certificate(tmp_path / "server.pem", "CN=server,O=database")
    client_pem = write_certificate(tmp_path / "client.pem", "CN=ann,O=shop")
    options = ["--auth", "--tlsMode", "requireTLS", "--tlsCertificateKeyFile", server_pem]
    tls = {"tls": True, "tlsCAFile": server_pem, "tlsCertificateKeyFile": client_pem}
    with Mongod(tmp_path, *options, "--tlsCAFile", client_pem) as server:
        with server.client(**tls) as client:
            roles = [{"role": "root", "db": "admin"}]
            client["$external"].command("createUser", "CN=ann,O=shop", roles=roles)
        by_certificate = tls | {"authMechanism": "MONGODB-X509"}
        for username in ("CN=ann,O=shop", ""):
            with items(server, username, mongoclient_kwargs=by_certificate) as store:
                store.update({"k": 1})
                assert store.count() == 1


def test_a_slow_reader_keeps_its_cursor_and_session(mongod, mongo, monkeypatch):
    monkeypatch.setattr(mongo_connection, "REFRESH_SECONDS", 0.05)
    store = mongo("items", key="k")
    store.update([{"k": k} for k in range(300)])
    with mongod.client() as client:

        def refreshes():
            now = client.admin.command("serverStatus")["metrics"]["commands"]
            return now.get("refreshSessions", {}).get("total", 0)

        before, reader = refreshes(), store.query()
        next(reader)
        assert wait_for(lambda: refreshes() > before)
    assert len(list(reader)) == 299


def test_a_killed_server_is_a_transient_error_and_the_store_recovers(tmp_path):
    with Mongod(tmp_path) as server:
        store = items(
            server, mongoclient_kwargs={"journal": True, "serverSelectionTimeoutMS": 1500}
        )
        store.update([{"k": k} for k in range(300)])
        reader = store.query()
        next(reader)
        server.stop(signal.SIGKILL)
        with pytest.raises(StoreUnavailable):
            list(reader)
        with pytest.raises(StoreUnavailable):
            store.put([store.encode({"k": 1})])
        server.start()
        with store:
            assert store.count() == 300


@pytest.mark.timeout(120)
def test_closing_does_not_wait_for_a_killed_server(tmp_path):
    with Mongod(tmp_path) as server:
        uri = f"mongodb://{server.host}:{server.port}/?serverSelectionTimeoutMS=3600000"
        store = MongoStore("shop", "items", uri=uri, key="k")
        store.update({"k": 1})
        client = store._collection.database.client
        server.stop(signal.SIGKILL)
    wait_for(lambda: not client.topology_description.has_known_servers)
    store.close()
    with pytest.raises(InvalidOperation, match="after close"):
        client.admin.command("ping")
