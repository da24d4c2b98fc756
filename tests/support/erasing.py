"""`prune` and `retire` on a sink that has releases."""

import sys

from prefect_builders.cli.prune import prune
from prefect_builders.cli.retire import retire
from prefect_builders.loading.files import load
from tests.support.operating import unique

FILE = """
from pydantic import BaseModel

from prefect_builders import CopyBuilder, stores


class Person(BaseModel):
    id: int
    email: str


people = stores.SQLiteStore("crm.db", "people", key="id")
state = stores.SQLiteStore("crm.db", "state")
__builder__ = CopyBuilder(people, stores.{sink}, name="export")
"""


def check_erasure(sink, everything, folder, monkeypatch):
    """`sink` is the code that makes the sink, and `everything` gives all its system's rows."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    file = folder / f"{unique('people').replace('-', '_')}.py"
    file.write_text(FILE.format(sink=sink))
    builder = load(str(file))
    builder.source.update(
        {"id": n, "email": f"{name}@"} for n, name in enumerate(["ada", "bob", "cy"])
    )
    assert builder.run().ok
    assert builder.run(stage=True, full=True).ok
    assert builder.publish().ok
    assert builder.run(stage=True, full=True).ok

    builder.source.remove_docs({"id": 0})
    assert builder.run().deleted == 1
    assert "ada@" in str(everything())
    prune(str(file))
    assert "ada@" not in str(everything())
    assert b"ada@" not in (folder / "crm.db").read_bytes()
    assert "bob@" in str(everything())

    assert builder.run(stage=True, full=True).ok
    assert retire(str(file), "export", yes=True) == 0
    assert "bob@" not in str(everything())
