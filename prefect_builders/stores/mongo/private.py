"""Every use of pymongo's private parts. Each has a test that fails when pymongo changes it."""

import atexit

from pymongo.synchronous import monitor


def skip_wait_at_exit() -> None:
    """Spare a process of ours the half second for which pymongo awaits its sleeping threads.

    pymongo has no option for this. If it renames the hook, a worker only ends more slowly.
    """
    if wait := getattr(monitor, "_shutdown_resources", None):
        atexit.unregister(wait)
