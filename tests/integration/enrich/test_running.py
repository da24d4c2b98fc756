"""Enrichers in a flow, in steps, and under a watch that is killed while an application writes."""

import json
import random
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from prefect_builders import EnrichBuilder, pipeline_flow
from prefect_builders.stores import MemoryStore
from tests.support.command import COMMAND, command
from tests.support.servers import Service, wait_for

SHOP = """
from prefect_builders import EnrichBuilder
from prefect_builders.stores import MongoStore

products = MongoStore({database!r}, "products", uri={uri!r}, key="_id")


def slugify(product):
    return {{"slug": product["name"].lower()}}


def shout(batch):
    return [{{"loud": product.get("slug", "") + "!"}} for product in batch]


louds = EnrichBuilder.from_batch_function(shout, products, ["slug"], ["loud"], cache_on=["slug"])
slugs = EnrichBuilder.from_function(slugify, products, ["name"], ["slug"], query={{"active": True}})
__builders__ = [louds, slugs]
"""


@pytest.fixture
def collection(replica_set, replicated, tmp_path):
    """The pymongo collection that `shop.py` enriches."""
    database = replicated("products").database
    (tmp_path / "shop.py").write_text(SHOP.format(database=database, uri=replica_set.uri))
    with replica_set.client() as client:
        yield client[database].products


def enriched(product):
    if not product["active"]:
        return product | {"loud": "!"}
    return product | {"slug": product["name"].lower(), "loud": product["name"].lower() + "!"}


class Application(threading.Thread):
    """Writes without a pause, and remembers what it wrote."""

    def __init__(self, collection, count):
        super().__init__()
        self.collection = collection
        self.count = count
        self.written = {key: self.new(key) for key in range(count)}
        self.stopping = threading.Event()
        self.random = random.Random(1)
        collection.insert_many(self.written.values())

    def new(self, key):
        return {"_id": key, "name": f"Product {key}", "active": True, "stock": 0}

    def run(self):
        while not self.stopping.wait(0.003):
            key = self.random.randrange(self.count)
            action = self.random.choice(["name", "name", "stock", "active", "replace", "delete"])
            if key not in self.written or action == "replace":
                self.written[key] = self.new(key)
                self.collection.replace_one({"_id": key}, self.written[key], upsert=True)
            elif action == "delete":
                del self.written[key]
                self.collection.delete_one({"_id": key})
            else:
                number = self.random.randrange(1000)
                values = {"name": f"Name {number}", "stock": number, "active": number % 2 == 0}
                self.written[key][action] = values[action]
                self.collection.update_one({"_id": key}, {"$set": {action: values[action]}})


def test_a_watch_that_is_killed_beside_a_writing_application(collection, tmp_path):
    application = Application(collection, 300)
    line = [COMMAND, "watch", "shop.py", "--local", "--workers", "1"]
    watch = Service(line, tmp_path / "watch.log", cwd=tmp_path)

    def await_a_write(number):
        collection.update_one({"_id": "probe"}, {"$set": {"name": f"P{number}"}})
        wait_for(lambda: collection.find_one({"_id": "probe", "loud": f"p{number}!"}))

    def kill_workers():
        for worker in psutil.Process(watch.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def differences():
        found = {product["_id"]: product for product in collection.find({"_id": {"$ne": "probe"}})}
        expected = {key: enriched(product) for key, product in application.written.items()}
        return [key for key in found | expected if found.get(key) != expected.get(key)]

    collection.insert_one({"_id": "probe", "name": "P", "active": True})
    application.start()
    with watch:
        try:
            for number in range(6):
                await_a_write(number)
                time.sleep(number * 0.013)  # so that the kills meet different parts of a round
                if number % 2:
                    watch.stop(signal.SIGKILL)
                    watch.start()
                else:
                    kill_workers()
        finally:
            application.stopping.set()
            application.join()
        wait_for(lambda: not differences())
    assert command("verify", "shop.py", cwd=tmp_path).returncode == 0


def test_steps_and_the_commands_that_look(collection, tmp_path):
    def run(*arguments, status=0):
        done = command(*arguments, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    application = Application(collection, 4)
    assert "product 1" in run("plan", "shop.py:slugs", "--diff", 4)
    staged = command("run", "shop.py", "--local", "--stage", cwd=tmp_path)
    assert staged.returncode != 0
    assert "no copy to swap in" in staged.stderr
    assert collection.database.list_collection_names() == ["products"]

    plan = json.loads(run("step", "prechunk", "shop.py:slugs", "--chunks", 1, "--json"))
    collection.delete_one({"_id": 3})
    run("step", "process", "shop.py:slugs", "--run", plan["run"], "--chunk", 1)
    run("step", "finalize", "shop.py:slugs", "--run", plan["run"])
    assert list(collection.find()) == [
        application.written[key] | {"slug": f"product {key}"} for key in range(3)
    ]
    run("status", "shop.py:slugs")
    collection.update_one({"_id": 1}, {"$unset": {"slug": ""}})
    run("status", "shop.py:slugs", status=1)
    assert "stale" in run("explain", "shop.py:slugs", 1)


@pytest.mark.usefixtures("prefect")
def test_a_pipeline_flow_enriches_a_store_that_its_workers_borrow():
    def double(item):
        return {"b": 2 * item["a"]}

    def triple(item):
        return {"c": 3 * item["b"]}

    items = MemoryStore("items", key="k")
    items.update([{"k": k, "a": k} for k in range(20)])
    enrichers = [
        EnrichBuilder.from_function(triple, items, reads=["b"], writes=["c"]),
        EnrichBuilder.from_function(double, items, reads=["a"], writes=["b"]),
    ]
    assert pipeline_flow(enrichers, workers=1)().built == 40
    assert items.distinct("c") == [6 * k for k in range(20)]
