"""A value that differs between two loads of a file is made stable, or stops the run by name."""

import json
import os
import subprocess
import sys

import pytest

from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND

MODELS = """
import json, sys
import sqlalchemy as sql
from sklearn.feature_extraction.text import TfidfVectorizer
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship
from prefect_builders import MapBuilder
from prefect_builders.incremental.fingerprint import fingerprint
from prefect_builders.stores import MemoryStore

word = sys.argv[1]

class Base(DeclarativeBase):
    pass

class Maker(Base):
    __tablename__ = "makers"
    id: Mapped[int] = mapped_column(primary_key=True)
    products: Mapped[list["Product"]] = relationship(back_populates="maker")

class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sql.String(20), default=word)
    maker_id = mapped_column(sql.ForeignKey("makers.id"))
    maker: Mapped[Maker] = relationship(back_populates="products")

TABLE = sql.Table(word, sql.MetaData(), sql.Column("a", sql.Integer))
QUERY = sql.select(Maker.id).where(Maker.id == word)
WORDS = TfidfVectorizer(stop_words=["the"]).fit(["the first text", word])

if "used" in sys.argv:
    Base.metadata.create_all(engine := sql.create_engine("sqlite://"))
    Session(engine).scalars(sql.select(Product)).all()
    Session(engine).scalars(QUERY).all()
    WORDS.transform(["text"])

functions = {
    "model": lambda d: Product,
    "related model": lambda d: Maker,
    "table": lambda d: TABLE,
    "query": lambda d: QUERY,
    "vectorizer": lambda d: WORDS,
}
print(json.dumps({
    name: fingerprint(MapBuilder.from_function(f, MemoryStore(), MemoryStore()), {}).digest
    for name, f in functions.items()
}))
"""


def python(folder, *arguments):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_vectorizers_and_sqlalchemy_count_by_what_they_hold(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    runs = [["apple"], ["apple", "used"], ["pear"]]
    first, used, edited = (json.loads(python(tmp_path, "models.py", *each).stdout) for each in runs)
    assert first == used
    assert [name for name in first if first[name] == edited[name]] == []


JOB = """
import uuid
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

VALUE = {value}
source, target = SQLiteStore("x.db", "source", key="k"), SQLiteStore("x.db", "target", key="k")
__builder__ = MapBuilder.from_function(lambda d: dict(a=VALUE), source, target, name="job")
__builder__.build_mode = "one process"
if __name__ == "__main__":
    __builder__.run()
"""


def run_job(folder, how, value):
    with SQLiteStore(folder / "x.db", "source", key="k") as source:
        source.update({"k": 0})
    (folder / "job.py").write_text(JOB.format(value=value))
    return python(folder, *how, "job.py")


def stored(folder):
    with SQLiteStore(folder / "x.db", "target", key="k") as target:
        return target.query_one()["a"]


@pytest.mark.parametrize(("how", "status"), [([COMMAND, "run", "--local"], 2), ([], 1)])
def test_any_other_stops_the_second_run_by_name(tmp_path, how, status):
    assert run_job(tmp_path, how, "uuid.uuid4().hex").returncode == 0
    first = stored(tmp_path)
    second = run_job(tmp_path, how, "uuid.uuid4().hex")
    assert second.returncode == status
    assert "variable job.VALUE differs each time" in " ".join(second.stderr.split())
    assert 'untracked=["VALUE"]' in second.stderr
    assert stored(tmp_path) == first


def test_a_value_that_was_edited_rebuilds(tmp_path):
    for value in (1, 2):
        assert run_job(tmp_path, [COMMAND, "run", "--local"], value).returncode == 0
        assert stored(tmp_path) == value
