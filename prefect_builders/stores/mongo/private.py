"""Every use of pymongo's private parts. Each has a test that fails when pymongo changes it."""

import atexit
from typing import Any

from pymongo import MongoClient
from pymongo.synchronous import monitor


def skip_wait_at_exit() -> None:
    """Spare a process of ours the half second for which pymongo awaits its sleeping threads.

    pymongo has no option for this. If it renames the hook, a worker only ends more slowly.
    """
    if wait := getattr(monitor, "_shutdown_resources", None):
        atexit.unregister(wait)


def without_encryption(client: MongoClient[Any]) -> MongoClient[Any]:
    """A new client with the same address and login, which shows ciphertext as it is stored.

    pymongo makes one in this way for its key vault. It has no public way to copy a client.
    """
    return client._duplicate(auto_encryption_opts=None)
