"""Real replica sets and sharded clusters on loopback ports, for the tests and the benchmarks."""

import signal
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pymongo
from pymongo.errors import ConnectionFailure, OperationFailure

from tests.support.servers import Mongod, Service, find_mongod, free_port, wait_for

FAIL_POINTS = ("--setParameter", "enableTestCommands=1")


class ReplicaSet:
    """One or more mongod processes that replicate. `options` go to each of them.

    The last `arbiters` of the `size` members vote, but hold no data.
    """

    def __init__(self, folder, *options, size=1, name="rs", arbiters=0):
        self.name, self.arbiters, self.is_config = name, arbiters, "--configsvr" in options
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

    def elect(self, member):
        """Have a member stand for primary until it wins."""

        def stands():
            client = member.client(directConnection=True)
            with client, suppress(ConnectionFailure, OperationFailure):
                return client.admin.command("replSetStepUp")

        wait_for(stands)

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
            for member in config["members"][len(self.members) - self.arbiters :]:
                member["arbiterOnly"] = True
            if self.is_config:
                config["configsvr"] = True
            with self.members[0].client(directConnection=True) as client:
                client.admin.command("replSetInitiate", config)
            self.primary()
            self._started = started.pop_all()
        return self

    def __exit__(self, *_):
        self._started.close()


class Mongos(Mongod):
    def __init__(self, folder, config, *options):
        self.port = free_port()
        command = [Path(find_mongod()).with_name("mongos"), "--nounixsocket"]
        command += ["--configdb", f"{config.name}/{config.addresses[0]}"]
        command += ["--bind_ip", self.host, "--port", self.port, *options]
        Service.__init__(self, command, Path(folder) / "mongos.log")


class ShardedCluster:
    """A router in front of shards that have `sizes` members. `options` go to every process."""

    def __init__(self, folder, *options, sizes=(1, 1)):
        folder = Path(folder)
        self.config = ReplicaSet(folder / "config", "--configsvr", *options, name="config")
        # A set of one commits only as often as it flushes its journal, and each read awaits that.
        of_shards = ("--shardsvr", "--journalCommitInterval", "5", *options)
        self.shards = [
            ReplicaSet(folder / f"s{n}", *of_shards, name=f"s{n}", size=size)
            for n, size in enumerate(sizes)
        ]
        self.router = Mongos(folder, self.config, *options)
        self.host, self.port, self.client = self.router.host, self.router.port, self.router.client

    def shard(self, database, collection, key):
        with self.client() as client:
            client.admin.command("enableSharding", database)
            client.admin.command("shardCollection", f"{database}.{collection}", key=key)

    def __enter__(self):
        with ExitStack() as started:
            for replicas in (self.config, *self.shards):
                started.enter_context(replicas)
            started.callback(self.router.start().stop, signal.SIGKILL)
            with self.client() as client:
                for shard in self.shards:
                    client.admin.command("addShard", f"{shard.name}/{shard.addresses[0]}")
            self._started = started.pop_all()
        return self

    def __exit__(self, *_):
        self._started.close()


@contextmanager
def fail_point(server, name, mode="alwaysOn", **data):
    """Turn on a fault in a mongod that was started with `FAIL_POINTS`."""
    with server.client(directConnection=True) as client:
        client.admin.command("configureFailPoint", name, mode=mode, data=data)
        try:
            yield
        finally:
            client.admin.command("configureFailPoint", name, mode="off")


def _is_primary(member):
    if member.process.poll() is not None:
        return False
    client = member.client(directConnection=True, serverSelectionTimeoutMS=2000)
    with client, suppress(ConnectionFailure, OperationFailure):
        return client.admin.command("hello")["isWritablePrimary"]
    return False
