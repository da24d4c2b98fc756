"""Builders that call a slow, limited and paid HTTP service. The service takes the measurements."""

import json
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from benchmarks.bench import FOLDER, THEN
from benchmarks.contenders.service import LATENCY, vector
from benchmarks.table import row
from tests.support.servers import BIN, Service, free_port, wait_for

EMBED = [BIN / "prefect-builders", "run", "embed.py", "--workers", "2"]
RATE, KILLS = 50, 10
CACHED = {"cache_on": ["text"], "concurrency": 20}


class PaidService(Service):
    def __init__(self, folder):
        self.port = free_port()
        super().__init__([sys.executable, FOLDER / "service.py", self.port], folder / "service.log")
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False)

    def ready(self):
        with suppress(httpx.TransportError):
            return self.counts()
        return False

    def counts(self):
        return self.client.get("/count").json()

    def reset(self, limit=0):
        self.client.get(f"/reset/{limit}")


def paid_calls(bench, size):
    with tempfile.TemporaryDirectory() as name, PaidService(Path(name)) as service:
        bench.env["BENCH_SERVICE"] = str(service.port)
        _in_flight(bench, service, int(20_000 * size), batch_size=100, concurrency=8)
        _in_flight(bench, service, int(5_000 * size), concurrency=200)
        _limited(bench, service, int(500 * size), "two workers")
        with _dask(bench, Path(name)) as address:
            _limited(bench, service, int(500 * size), "Dask", "--dask", address)
        _cached(bench, service, int(10_000 * size), int(3_000 * size))
        _killed(bench, service, int(10_000 * size), int(3_000 * size))
        service.client.close()


def _load(bench, count, distinct=None):
    def product(k, count):
        text = f"product {k % (distinct or count):08d}"
        return {"k": k, "text": text, "stock": 1, "last_updated": THEN}

    bench.load(count, product)


def _build(bench, service, options, *flags):
    """Run to the end, check every document, and give the service's counts."""
    bench.once([*EMBED, *flags], "ours", json.dumps(options))
    wanted = {d["k"]: (vector(d["text"]), d["last_updated"]) for d in bench.database.source.find()}
    assert {d["k"]: (d["vector"], d["last_updated"]) for d in bench.database.ours.find()} == wanted
    return service.counts()


def _in_flight(bench, service, count, **options):
    times = []
    for _ in range(bench.repeats):
        _load(bench, count)
        service.reset()
        counts = _build(bench, service, options)
        assert counts["most_in_flight"] <= options["concurrency"], counts
        times.append(counts["seconds"])
    batch, flying = options.get("batch_size", 1), options["concurrency"]
    seconds, ideal = statistics.median(times), count / batch / flying * LATENCY
    what = f"items in batches of {batch}" if batch > 1 else "single calls"
    note = f"{ideal / seconds:.0%} of the ideal rate"
    row(f"{count:,} {what}, {flying} in flight", f"{seconds:.2f} s", note=note)


def _limited(bench, service, count, where, *flags):
    _load(bench, count)
    service.reset(RATE)
    counts = _build(bench, service, {"rate_limit": RATE, "concurrency": 20}, *flags)
    used = count / counts["seconds"] / RATE
    note = f"{used:.0%} of the limit; {counts['refused']} answers of 429"
    row(f"{count:,} calls, `rate_limit={RATE}`, {where}", f"{counts['seconds']:.1f} s*", note=note)


def _cached(bench, service, count, distinct):
    _load(bench, count, distinct)
    service.reset()
    options = CACHED | {"batch_size": 100}
    first = _build(bench, service, options)["paid"]
    change = {"$set": {"last_updated": datetime.now(UTC)}, "$inc": {"stock": 1}}
    bench.database.source.update_many({}, change)
    again = _build(bench, service, options)["paid"] - first
    note = f"{again:,} paid after another field changed in all"
    row(f"{count:,} items with {distinct:,} distinct texts", f"{first:,} paid*", note=note)


def _killed(bench, service, count, distinct):
    """SIGKILL at even steps, by turns for one worker and for the whole run."""
    _load(bench, count, distinct)
    service.reset()
    env = bench.env | {"BENCH_SOURCE": "source", "BENCH_TARGET": "ours"}
    env["BENCH_JOB"] = json.dumps(CACHED)
    step, quiet = distinct // (KILLS + 2), subprocess.DEVNULL
    for _ in range(KILLS // 2):
        run = psutil.Popen(EMBED, cwd=FOLDER, env=env, stdout=quiet, stderr=quiet)
        try:
            _await_payment(service, step)
            run.children()[-1].kill()
            _await_payment(service, step)
        finally:
            run.kill()
            run.wait()
    twice = _build(bench, service, CACHED)["paid"] - distinct
    each = twice / KILLS / (CACHED["concurrency"] / LATENCY)
    note = f"{each:.2f} s of calls for each kill"
    row(f"the same in single calls, with {KILLS} kills", f"{twice:,} paid twice*", note=note)


def _await_payment(service, more):
    goal = service.counts()["paid"] + more
    wait_for(lambda: service.counts()["paid"] >= goal)


@contextmanager
def _dask(bench, folder):
    from distributed import Client

    address = f"tcp://127.0.0.1:{(port := free_port())}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [BIN / "dask", "worker", address, "--nthreads", 1, "--no-nanny", *local]
    commands = [[BIN / "dask", "scheduler", "--port", port, *local], worker, worker]
    with ExitStack() as stack:
        for command in commands:
            service = Service(command, folder / "dask.log", bench.env, folder)
            stack.callback(service.start().stop, signal.SIGKILL)
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address
