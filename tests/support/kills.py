"""A kill at a chosen write. No later write succeeds either, so no clean-up can help."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from prefect_builders.stores import MongoStore
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase
from prefect_builders.stores.mongo.generations import MongoGenerations

WRITES = {
    SQLiteDatabase: ["writing"],
    MongoGenerations: ["create", "keep_live", "swap", "drop"],
    MongoStore: ["replace_if", "put", "delete", "remove_docs"],
}


class Killed(BaseException):
    pass


@contextmanager
def killed_after(writes, before_each=lambda: None, kinds=WRITES):
    """End the block in place of the write that follows so many. `.happened` says whether it did."""
    kill = SimpleNamespace(happened=False, left=writes, looking=False)

    def counted(method):
        def write(*arguments, **keywords):
            if not kill.looking:
                kill.happened |= kill.left == 0
                if kill.happened:
                    raise Killed
                kill.left -= 1
                kill.looking = True
                before_each()
                kill.looking = False
            return method(*arguments, **keywords)

        return write

    with ExitStack() as patches:
        for kind, names in kinds.items():
            for name in names:
                patches.enter_context(mock.patch.object(kind, name, counted(getattr(kind, name))))
        try:
            yield kill
        except Killed:
            return
