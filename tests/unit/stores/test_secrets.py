import json
import pickle
import traceback

import pytest
from pydantic import SecretStr

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores import BlockSecret, EnvSecret, MongoStore, MongoURIStore
from prefect_builders.stores.secrets import MASK, redact


@pytest.mark.parametrize(
    "arguments",
    [
        {"username": "ann", "password": "hunter-1"},
        {"username": "ann", "password": SecretStr("hunter-2")},
        {"uri": "mongodb://ann:hunter%2F3@localhost/shop"},
        {"uri": SecretStr("mongodb://ann:hunter-4@localhost/shop")},
        {"uri": "mongodb://localhost/?tlsCertificateKeyFilePassword=hunter-5"},
        {"host": "mongodb://ann:hunter-6@localhost"},
        {"mongoclient_kwargs": {"tlsCertificateKeyFilePassword": "hunter-7"}},
    ],
)
def test_a_password_is_never_shown(arguments):
    store = MongoStore("shop", "items", **arguments)
    assert "hunter" not in f"{store!r} {store.name} {store.identity} {json.dumps(store.as_dict())}"
    assert "hunter" not in redact(str(arguments))
    assert b"hunter" in pickle.dumps(store)
    with pytest.raises(StoreConfigurationError, match="saved without its password"):
        MongoStore.from_dict(store.as_dict()).connect()


def test_redact_knows_each_spelling():
    MongoStore("shop", "items", username="ann", password="p@ss w/rd")
    assert redact("p@ss w/rd p%40ss+w%2Frd p%40ss%20w%2Frd") == f"{MASK} {MASK} {MASK}"
    assert redact("see amqp://bo:unseen@host/x") == f"see amqp://bo:{MASK}@host/x"


@pytest.mark.parametrize(
    "password", ["sesame/8", "sesame@9", "sesame?x", "sesame?x=1", "a:sesame/b"]
)
def test_a_broken_uri_is_not_quoted(password, dead_port):
    store = MongoURIStore(f"mongodb://ann:{password}@127.0.0.1:{dead_port}/shop", "items")
    with pytest.raises(StoreConfigurationError, match="bad MongoDB address") as failure:
        store.connect()
    assert failure.value.__context__ is None
    assert "sesame" not in "".join(traceback.format_exception(failure.value)) + store.identity


def test_an_at_sign_in_an_option_is_no_login():
    uri = "mongodb://localhost:27018/shop?appName=ann@work"
    assert MongoURIStore(uri, "items").as_dict()["uri"] == uri


def test_a_blank_host_or_port_in_a_spec_is_the_default():
    blank = MongoStore("shop", "items", host=None, port=None)
    assert blank.identity == MongoStore("shop", "items").identity


def test_references_stay_references():
    login = BlockSecret("mongodb-credentials/shop")
    store = MongoStore(None, "items", uri=EnvSecret("SHOP_URI"), credentials=login)
    twin = MongoStore.from_dict(json.loads(json.dumps(store.as_dict())))
    assert (twin.uri, twin.credentials) == (EnvSecret("SHOP_URI"), login)


def test_bad_references(monkeypatch):
    monkeypatch.delenv("SHOP_URI", raising=False)
    with pytest.raises(StoreConfigurationError, match="SHOP_URI is not set"):
        MongoURIStore(EnvSecret("SHOP_URI"), "items").connect()
    with pytest.raises(StoreConfigurationError, match="type and name"):
        BlockSecret("no-type")
