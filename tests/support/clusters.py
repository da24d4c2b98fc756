"""Real replica sets on loopback ports, for the tests and the benchmarks."""

import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import pymongo
from pymongo.errors import ConnectionFailure, OperationFailure

from tests.support.servers import Mongod, wait_for


class ReplicaSet:
    """One or more mongod processes that replicate. `options` go to each of them."""

    def __init__(self, folder, *options, size=1, name="rs"):
        self.name = name
        if "--wiredTigerCacheSizeGB" not in options:
            options += ("--wiredTigerCacheSizeGB", "0.5")
        if "--oplogSize" not in options:
            options += ("--oplogSize", "1000")
        self.members = [
            Mongod(Path(folder) / f"member{n}", "--replSet", name, *options) for n in range(size)
        ]
        self.addresses = [f"{member.host}:{member.port}" for member in self.members]
        self.uri = f"mongodb://{','.join(self.addresses)}/?replicaSet={name}"
        self.host, self.port = self.members[0].host, self.members[0].port

    def client(self, **options):
        return pymongo.MongoClient(self.uri, **options)

    def primary(self):
        """The member that takes writes, once there is one."""
        return wait_for(lambda: next(filter(_is_primary, self.members), None), 120)

    def kill(self, member=None):
        """End a member, by default the primary, without warning. Gives that member."""
        member = member or self.primary()
        member.stop(signal.SIGKILL)
        return member

    def restart(self, member):
        """Start a member again on its own data, after stopping it if it still runs."""
        if member.process.poll() is None:
            member.stop()
        member.start()

    def step_down(self):
        """Have the primary hand over. A set of one elects it again. Gives the new primary."""
        with self.primary().client(directConnection=True) as client, suppress(ConnectionFailure):
            client.admin.command("replSetStepDown", 2, secondaryCatchUpPeriodSecs=1, force=True)
        return self.primary()

    def __enter__(self):
        with ExitStack() as started:
            for member in self.members:
                member.start()
                started.callback(member.stop, signal.SIGKILL)  # An orderly end takes 15 s.
            config = {
                "_id": self.name,
                "members": [{"_id": n, "host": host} for n, host in enumerate(self.addresses)],
                "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500},
            }
            with self.members[0].client(directConnection=True) as client:
                client.admin.command("replSetInitiate", config)
            self.primary()
            self._started = started.pop_all()
        return self

    def __exit__(self, *_):
        self._started.close()


def _is_primary(member):
    if member.process.poll() is not None:
        return False
    client = member.client(directConnection=True, serverSelectionTimeoutMS=2000)
    with client, suppress(ConnectionFailure, OperationFailure):
        return client.admin.command("hello")["isWritablePrimary"]
    return False
