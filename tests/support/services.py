"""PostgreSQL and OpenSearch on free loopback ports, for the tests and the benchmarks.

Neither server runs as root. So under root they are started as `nobody`, in a folder of that user's.
"""

import os
import pwd
import shutil
import signal
import stat
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import psycopg

from tests.support.servers import ROOT, Service, free_port

POSTGRESQL = ROOT / ".postgresql"
OPENSEARCH = ROOT / ".opensearch"


class Unprivileged(Service):
    """A server that is installed in `prefix`, with a temporary folder that goes when it exits."""

    def __init__(self, prefix):
        self.folder = Path(tempfile.mkdtemp(prefix="prefect-builders-server-"))
        self.prefix = prefix.resolve()
        self.port = free_port()
        if os.geteuid() != 0:
            return
        nobody = pwd.getpwnam("nobody")
        self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        if not all(parent.stat().st_mode & stat.S_IXOTH for parent in self.prefix.parents):
            self.prefix = shutil.copytree(self.prefix, self.folder / "programs", symlinks=True)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(Unprivileged):
    password = "s3cret-of-the-tests"

    def __init__(self, *options):
        super().__init__(POSTGRESQL)
        data = self.folder / "data"
        (self.folder / "password").write_text(self.password)
        initdb = [self.prefix / "bin/initdb", data, "--username=tester", "--auth=password"]
        initdb += ["--pwfile=password", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=self.folder, **self.account)
        command = [self.prefix / "bin/postgres", "-D", data, "-h", "127.0.0.1", "-p", self.port]
        command += ["-k", "", *options]
        Service.__init__(self, command, self.folder / "log", cwd=self.folder)

    def uri(self, database="postgres"):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return psycopg.connect(self.uri(database), autocommit=True)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    def ready(self):
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False

    def stop(self, first=signal.SIGQUIT):
        """By default, end it as a crash would. It recovers from its log at the next start."""
        super().stop(first)


class OpenSearch(Unprivileged):
    def __init__(self):
        (OPENSEARCH / "libexec/opensearch/plugins").mkdir(exist_ok=True)
        super().__init__(OPENSEARCH)
        self.url = f"http://127.0.0.1:{self.port}"
        home = self.prefix / "libexec/opensearch"
        for name in "jvm.options", "log4j2.properties":
            lines = (home / "config" / name).read_text().splitlines()
            kept = [line for line in lines if "logs/" not in line]  # That folder is not ours.
            (self.folder / name).write_text("\n".join(kept))
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": self.port,
            "transport.port": free_port(),
            "path.data": self.folder / "data",
            "path.logs": self.folder / "logs",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
            "thread_pool.write.size": 1,  # With these two, a few clients are enough for a 429.
            "thread_pool.write.queue_size": 1,
        }
        lines = [f"{name}: {value}" for name, value in settings.items()]
        (self.folder / "opensearch.yml").write_text("\n".join(lines))
        env = {
            "OPENSEARCH_PATH_CONF": str(self.folder),
            "OPENSEARCH_TMPDIR": str(self.folder),
            "OPENSEARCH_JAVA_HOME": str(self.prefix / "lib/jvm"),
            "OPENSEARCH_JAVA_OPTS": "-Xms256m -Xmx256m -XX:TieredStopAtLevel=1",
        }
        Service.__init__(self, [home / "bin/opensearch"], self.folder / "log", env, self.folder)

    def ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/_cluster/health", trust_env=False).is_success
        return False
