"""Builders with a `version`. `python -m tests.support.versioned` prints their fingerprints."""

import argparse
import inspect
import json
import typing

import numpy as np
import pandas as pd
import sqlalchemy as sql
from pydantic import BaseModel, Field
from pydantic_settings import BaseSettings

from prefect_builders import GroupBuilder, Lookup, MapBuilder
from prefect_builders.stores import MemoryStore


class Settings(BaseSettings, env_prefix="VERSIONED_"):
    model: str = "small"
    log_level: str = "INFO"


class Answer(BaseModel):
    """The answer."""

    text: str = Field("", examples=["yes"])

    def shown(self, builder):
        return builder.style


def ask(doc) -> Answer:
    """The prompt."""
    return {"a": np.mean(doc["a"]), "b": [inspect.getdoc(ask), typing.get_type_hints(ask)]}


class Configured(MapBuilder):
    version = "2024-01"

    def __init__(self, source, target, given, **kwargs):
        self.given, self.style = given, "only an annotation leads to the code that reads this"
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return ask(item) | {"model": self.given.model}


class Grouped(GroupBuilder):
    version = 3

    def unary_function(self, item):
        return {"n": len(pd.DataFrame(item))}


def digests():
    def stores():
        return MemoryStore(key="k"), MemoryStore(key="k")

    rates = Lookup(MemoryStore("rates", key="k"), on="currency")
    builders = {
        "function": MapBuilder.from_function(ask, *stores(), version=1),
        "cache": MapBuilder.from_function(ask, *stores(), version=1, cache_on=["a"]),
        "untracked": MapBuilder.from_function(ask, *stores(), version=1, untracked=["numpy"]),
        "lookup": Configured(*stores(), None, lookups={"rate": rates}),
        "settings": Configured(*stores(), Settings()),
        "model": Configured(*stores(), Answer(text="a")),
        "namespace": Configured(*stores(), argparse.Namespace(model="small")),
        "array": Configured(*stores(), np.arange(5)),
        "column": Configured(*stores(), sql.column("price", sql.Integer)),
        "group": Grouped(*stores(), ["g"]),
    }
    return {name: builder.build_fingerprint().digest for name, builder in builders.items()}


if __name__ == "__main__":
    print(json.dumps(digests(), indent=4))
