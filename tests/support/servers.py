"""Real servers on free loopback ports, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pymongo

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
NO_ANALYTICS = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


def find_mongod():
    return shutil.which("mongod") or shutil.which("mongod", path=ROOT / ".mongodb" / "bin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    """Poll until `condition()` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true in {seconds} s")
        time.sleep(0.05)
    return value


class Service:
    """A background process with a log file. Stopping it ends its whole process group."""

    account = {}
    """The arguments with which `subprocess` starts it as another user."""

    def __init__(self, command, log, env=None, cwd=None):
        self.command, self.log, self.cwd = [str(part) for part in command], Path(log), cwd
        self.env = {**os.environ, **NO_ANALYTICS, **(env or {})}

    def ready(self):
        return True

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.cwd,
                start_new_session=True,
                **self.account,
            )
        wait_for(lambda: self.ready() or self.process.poll() is not None, 180)
        if self.process.poll():
            raise RuntimeError(f"{self.command[0]} ended:\n{self.log.read_text()[-3000:]}")
        return self

    def stop(self, first=signal.SIGTERM):
        for sent in (first, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, sent)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Mongod(Service):
    host = "127.0.0.1"

    def __init__(self, folder, *options):
        folder = Path(folder)
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        command = [find_mongod(), "--dbpath", folder / "data", "--nounixsocket"]
        command += ["--setParameter", "diagnosticDataCollectionEnabled=false"]  # It is never idle.
        command += ["--bind_ip", self.host, "--port", self.port, *options]
        super().__init__(command, folder / "mongod.log")

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def client(self, **options):
        return pymongo.MongoClient(self.host, self.port, **options)


class PrefectServer(Service):
    def __init__(self, folder):
        self.home = Path(folder)
        self.home.mkdir(parents=True, exist_ok=True)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api = f"{self.url}/api"
        command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port]
        env = {
            "PREFECT_HOME": str(self.home),
            "PREFECT_API_URL": self.api,
            "PREFECT_UI_STATIC_DIRECTORY": str(self.home / "ui"),
            "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
        }
        super().__init__(command, self.home / "server.log", env)

    def ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.api}/health").is_success
        return False

    def post(self, path, **body):
        def answer():  # 503 while the server's SQLite file is busy
            response = httpx.post(f"{self.api}/{path}", json=body, timeout=30)
            return response.status_code != 503 and response

        return wait_for(answer).raise_for_status().json()
