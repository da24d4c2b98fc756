"""A value that differs between two loads of a file is made stable, or stops the run by name."""

import json
import os
import subprocess
import sys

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
