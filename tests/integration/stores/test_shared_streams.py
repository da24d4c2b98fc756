"""Stores that share a connection and a change stream, as they do under a watch."""

import random
import threading
import uuid
from contextlib import ExitStack, closing

import pytest
from pymongo import monitoring

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores import MongoStore
from prefect_builders.stores.feed import Changes, NoFeed, PositionLost
from prefect_builders.stores.mongo.sharing import sharing_connections
from tests.support.clusters import ReplicaSet
from tests.support.servers import wait_for


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.streams_opened = 0

    def started(self, event):
        self.streams_opened += "$changeStream" in str(event.command.get("pipeline"))

    def succeeded(self, event):
        pass

    failed = succeeded


@pytest.fixture
def replicated(replicated):
    with sharing_connections():
        yield replicated


def client_of(store):
    return store._collection.database.client


def subscribed(store):
    changed = threading.Event()
    return changed, store.feed().subscribe(changed.set)


def test_only_stores_with_the_same_login_and_codec_share_a_client(replicated):
    one, same = replicated("a"), replicated("b")
    legacy = replicated("a", mongoclient_kwargs={"uuidRepresentation": "javaLegacy"})
    assert client_of(one) is client_of(same) is not client_of(legacy)
    one.close()
    assert same.count() == 0

    feeds = [one.feed(), legacy.feed()]
    subscribed(one), subscribed(legacy)
    positions = [feed.now() for feed in feeds]
    key = uuid.uuid4()
    legacy._collection.insert_one({"_id": key})
    standard_ids, legacy_ids = (f.read(p, 10).ids for f, p in zip(feeds, positions, strict=True))
    assert legacy_ids == [key] != standard_ids


def test_a_change_wakes_only_its_own_subscribers_and_needs_no_new_stream(replicated):
    commands = Commands()
    stores = [replicated(name, mongoclient_kwargs={"event_listeners": [commands]}) for name in "ab"]
    (first, _), (second, _) = map(subscribed, stores)
    position = stores[0].feed().now()
    opened = commands.streams_opened
    stores[0]._collection.insert_one({"_id": 1})
    assert first.wait(30)
    for _ in range(10):
        assert stores[0].feed().read(position, 10).ids == [1]
    assert not second.is_set()
    assert commands.streams_opened - opened < 10


@pytest.mark.parametrize("kept", [3, 50_000])
def test_no_write_is_lost_among_transactions_trimming_and_killed_cursors(
    replicated, monkeypatch, kept
):
    monkeypatch.setattr(limits, "SHARED_STREAM_WRITES", kept)
    monkeypatch.setattr(limits, "SCAN_BATCH", 4)  # which cuts transactions in two
    dice = random.Random(kept)
    stores = [replicated(name) for name in "abcdef"]
    client = client_of(stores[0])
    for store in stores:
        store._collection.database.create_collection(store.collection_name)
    positions, unread = {}, {}
    for step in range(150):
        number = dice.randrange(min(1 + step // 10, len(stores)))  # so that some join late
        store = stores[number]
        if number not in positions:
            positions[number], unread[number] = store.feed().now(), set()
        action = dice.random()
        ids = [f"{step}.{n}" for n in range(dice.randint(1, 9))]
        if action < 0.4:
            with client.start_session() as session, session.start_transaction():
                store._collection.insert_many([{"_id": id} for id in ids], session=session)
            unread[number].update(ids)
        elif action < 0.5:
            store._collection.database.unrelated.insert_one({})
        elif action < 0.53:
            store.feed().shared._cursor.kill()
        else:
            found, complete = set(), False
            while not complete:
                changes = store.feed().read(positions[number], dice.choice([0, 5, 1000]))
                found.update(changes.ids)
                positions[number], complete = changes.position, changes.complete
            assert found == unread[number]
            unread[number] = set()


def test_a_collection_that_is_made_again_or_capped_is_not_taken_for_the_old_one(replicated):
    store = replicated("a")
    store._collection.insert_one({"_id": 1})
    subscribed(store)
    feed = store.feed()
    position = feed.confirm(feed.now())
    store._collection.drop()
    store._collection.insert_one({"_id": 2})
    assert isinstance(store.feed().read(position, 10), PositionLost)  # at once

    position = store.feed().confirm(store.feed().now())
    store._collection.insert_one({"_id": 3})
    assert store.feed().read(position, 10).ids == [3]
    store._collection.database.command("convertToCapped", "a", size=10_000)
    wait_for(lambda: isinstance(store.feed(), NoFeed))


@pytest.mark.parametrize("event", ["drop", "rename", "replace"])
def test_a_collection_that_goes_ends_its_subscription_and_its_positions(replicated, event):
    store, other = replicated("a"), replicated("b")
    for each in (store, other):
        each._collection.insert_one({"_id": 1})
    _, subscription = subscribed(store)
    position = store.feed().now()
    if event == "drop":
        store._collection.drop()
    elif event == "rename":
        store._collection.rename("c")
    else:
        other._collection.rename("a", dropTarget=True)
    wait_for(lambda: subscription.has_ended)
    assert isinstance(store.feed().read(position, 10), PositionLost)


def test_each_login_gets_the_widest_stream_that_it_may_have(tmp_path):
    key_file = tmp_path / "key"
    key_file.write_text("a" * 20)
    key_file.chmod(0o600)
    with ReplicaSet(tmp_path, "--keyFile", key_file) as cluster:
        with cluster.client() as first:
            first.admin.command("createUser", "root", pwd="secret", roles=["root"])
        root = cluster.client(username="root", password="secret")
        with root, sharing_connections(), ExitStack() as stores:
            actions = ["find", "changeStream"]
            privilege = {"resource": {"db": "shop", "collection": "items"}, "actions": actions}
            root.shop.command("createRole", "items", privileges=[privilege], roles=[])
            root.shop.command("createUser", "reader", pwd="secret", roles=["read"])
            root.shop.command("createUser", "narrow", pwd="secret", roles=["items"])
            root.shop.items.insert_one({"_id": 0})

            def store(user, name="items", password="secret"):
                login = {"username": user, "password": password, "auth_source": "shop"}
                made = MongoStore("shop", name, cluster.host, cluster.port, **login)
                return stores.enter_context(closing(made))

            changed, _ = subscribed(store("reader"))
            subscribed(store("reader", "salaries"))
            narrow = store("narrow").feed()
            assert narrow.subscribe(print) is None
            assert isinstance(store("narrow", "salaries").feed(), NoFeed)
            with pytest.raises(StoreConfigurationError):
                store("reader", password="wrong").connect()

            position = narrow.now()
            root.shop.items.insert_one({"_id": 1})
            assert changed.wait(30)
            changes = narrow.read(position, 10)
            assert isinstance(changes, Changes)
            assert changes.ids == [1]
