"""What a watch holds and asks for, as counts."""

import time
from contextlib import suppress

import psutil

from prefect_builders import Lookup, MapBuilder
from prefect_builders.watch import builder_loop, carryover, warm_workers
from tests.integration.test_watch import Scale, held, items, seen, watching


def server_status(store):
    return store._collection.database.client.admin.command("serverStatus")


def workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "prefect_builders.workers" in str(child.cmdline()):
                found.append(child)
    return found


def caught_up(until):
    until(lambda: all(each.report and not each.lag for each in until.watcher.snapshots()))


def test_idle_builders_share_a_stream_and_keep_few_workers(replicated, tmp_path, monkeypatch):
    monkeypatch.setattr(warm_workers, "KEPT_WORKERS", 1)
    monkeypatch.setattr(builder_loop, "QUIET_SECONDS", 10**6)
    monkeypatch.setattr(builder_loop, "IDLE_SECONDS", 0.05)
    pairs = [(replicated(f"s{n}", key="k"), replicated(f"t{n}", key="k")) for n in range(6)]
    for source, _ in pairs:
        source.update(items([0]))
        source.close()
    builders = [Scale(*pair, tmp_path, name=f"b{n}") for n, pair in enumerate(pairs)]
    with watching(*builders) as until:
        caught_up(until)
        until(lambda: len(workers()) == 2)  # the one that is kept, and the spare
        assert len({pid for _, pid, _ in seen(tmp_path)}) == 6  # none has served two builders
        clients = {id(store._collection.database.client) for pair in pairs for store in pair}
        assert len(clients) == 1

        def is_quiet():
            before = server_status(pairs[0][0])
            time.sleep(1)
            after = server_status(pairs[0][0])
            assert after["metrics"]["cursor"]["open"]["total"] >= 1
            return after["network"]["numRequests"] - before["network"]["numRequests"] <= 6

        until(is_quiet)
        before = {each.pid for each in workers()}
        source, target = pairs[0] if seen(tmp_path)[0][1] not in before else pairs[-1]
        source.update(items([0], a=50))
        until(lambda: held(target) == {0: 100})
        assert seen(tmp_path)[-1][1] in before
    assert not workers()


def test_busy_rounds_put_off_saving_the_manifest_and_lose_nothing(
    replicated, tmp_path, monkeypatch
):
    source, target = replicated("s", key="k"), replicated("t", key="k")
    manifest = replicated("t._manifest", key="owner")
    source.update(items(range(6)))
    builder = Scale(source, target, tmp_path)
    monkeypatch.setattr(carryover, "SAVE_SECONDS", 10**6)

    def edit(k, a):
        source.update(items([k], a=a))
        until(lambda: held(target).get(k) == 2 * a)
        caught_up(until)

    with watching(builder) as until:
        caught_up(until)
        edit(0, a=10)
        saved = manifest.query_one()
        edit(1, a=10)
        edit(2, a=10)
        assert manifest.query_one() == saved
        plan = Scale(source, target, tmp_path).plan()
        assert (plan.to_build, plan.unchanged) == (0, 6)
        assert plan.method.startswith("read the change feeds")

        edit(6, a=10)  # A new item changes the counts, so it is saved at once.
        saved = manifest.query_one()
        assert saved["checkpoint"]["tally"]["items"] == 7

        edit(3, a=10)
        assert manifest.query_one() == saved
        monkeypatch.setattr(carryover, "SAVE_SECONDS", 0)
        source._collection.update_one({"k": 4}, {"$set": {"other": 1}})
        source._collection.update_one({"k": 4}, {"$unset": {"other": 1}})
        until(lambda: manifest.query_one()["last_built"] > saved["last_built"])

        monkeypatch.setattr(carryover, "SAVE_SECONDS", 10**6)
        edit(5, a=10)
    source.update(items([5], a=20))
    report = builder.run()
    assert (report.built, report.unchanged) == (1, 6)
    assert held(target) == {0: 20, 1: 20, 2: 20, 3: 20, 4: 10, 5: 40, 6: 20}


def test_a_watch_that_goes_idle_saves_what_it_has_put_off(replicated, tmp_path, monkeypatch):
    monkeypatch.setattr(carryover, "SAVE_SECONDS", 1)
    monkeypatch.setattr(builder_loop, "QUIET_SECONDS", 10**6)
    source, target = replicated("s", key="k"), replicated("t", key="k")
    source.update(items([0]))
    with watching(Scale(source, target, tmp_path)) as until:
        for a in (10, 20, 30):
            source.update(items([0], a=a))
            until(lambda a=a: held(target) == {0: 2 * a})
        outsider = Scale(source, target, tmp_path)
        until(lambda: outsider.plan().method == "read the change feeds: 0 changed documents")


class Priced(MapBuilder):
    def unary_function(self, item, prices):
        return {"a": item["a"] + len(prices["list"])}


def test_a_worker_frees_what_each_round_has_looked_up(replicated):
    source, target = replicated("s", key="k"), replicated("t", key="k")
    prices = replicated("prices", key="g")
    size = 4_000_000
    prices.update([{"g": g, "list": "x" * size} for g in (0, 1)])
    source.update(items(range(40)))
    builder = Priced(source, target, lookups={"prices": Lookup(prices, on="g")})
    with watching(builder) as until:
        caught_up(until)
        (worker,) = workers()
        before = worker.memory_info().rss
        for k in range(40):
            source.update(items([k], a=0))
            until(lambda k=k: target.query_one({"k": k})["a"] == size)
        assert worker.memory_info().rss - before < 20 * size
