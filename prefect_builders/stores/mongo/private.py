"""Every use of pymongo's private parts. Each has a test that fails when pymongo changes it."""

import atexit
import weakref
from typing import Any

from pymongo import MongoClient
from pymongo.client_session import ClientSession
from pymongo.synchronous import monitor


def skip_wait_at_exit() -> None:
    """Spare a process of ours the half second for which pymongo awaits its sleeping threads.

    pymongo has no option for this. If it renames the hook, a worker only ends more slowly.
    """
    if wait := getattr(monitor, "_shutdown_resources", None):
        atexit.unregister(wait)


def without_encryption(client: MongoClient[Any]) -> MongoClient[Any]:
    """Return a new client with the same address and login, which shows ciphertext as it is stored.

    pymongo makes one in this way for its key vault. It has no public way to copy a client.
    """
    return client._duplicate(auto_encryption_opts=None)


def session_that_adds(client: MongoClient[Any], fields: dict[str, Any]) -> ClientSession:
    """Start a session whose commands have these fields too.

    pymongo's bulk writes take no options but those that it knows.
    """
    session = client.start_session(causal_consistency=False)
    prepare = ClientSession._apply_to
    own = weakref.proxy(session)

    def prepare_and_add(command: Any, *args: Any, **kwargs: Any) -> None:
        prepare(own, command, *args, **kwargs)
        command.update(fields)

    vars(session)["_apply_to"] = prepare_and_add
    return session
