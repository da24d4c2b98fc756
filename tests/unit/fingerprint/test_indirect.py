"""Code and values that a function reaches without naming them as variables."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.project import write

HEAD = """
import dataclasses, decimal, functools, sys, typing
from typing import Annotated, NamedTuple, TypeVar
import pydantic
from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import TypeAliasType, TypedDict
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
SPARE = "spare"
"""
TAIL = """
source = MemoryStore(key="k")
source.update({"k": 0})
job = MapBuilder.from_function(
    lambda d: {"v": f(d)}, source, MemoryStore(key="k"), track=globals().get("TRACK")
)
"""
DRIVER = """
import importlib, json, sys
from prefect_builders.incremental.fingerprint import fingerprint
found = {}
for name in sys.argv[1:]:
    job = importlib.import_module(name).job
    digest = fingerprint(job, {}).digest
    built = [job.run().built, job.run().built]
    found[name] = {"digest": digest, "built": built, "v": job.target.query_one().get("v")}
print(json.dumps(found))
"""
N = "\nclass N(BaseModel):\n    m: int = $\n"
FUTURE = "from __future__ import annotations\n"

# Each `f` returns the number that stands for `$`.
CASES = {
    "quoted_model": f"class M(BaseModel):\n    n: list['N']{N}f = lambda d: M(n=[{{}}]).n[0].m",
    "later_model": f"{FUTURE}class M(BaseModel):\n    n: N{N}f = lambda d: M(n={{}}).n.m",
    "later_default": f"""{FUTURE}
class M(BaseModel):
    n: Annotated[int, Field(default=LATER)]
LATER = $
f = lambda d: M().n""",
    "pydantic_dataclass": f"""
@pydantic.dataclasses.dataclass
class M:
    n: 'N'{N}
f = lambda d: M(n={{}}).n.m""",
    "dataclass": f"""
@dataclasses.dataclass
class M:
    n: list['N']{N}
f = lambda d: TypeAdapter(M).validate_python({{'n': [{{}}]}}).n[0].m""",
    "typed_dict": f"""
class M(TypedDict):
    n: 'N'{N}
f = lambda d: TypeAdapter(M).validate_python({{'n': {{}}}})['n'].m""",
    "named_tuple": f"""
class M(NamedTuple):
    n: 'N'{N}
f = lambda d: TypeAdapter(M).validate_python([{{}}]).n.m""",
    "alias": f"""
Many = TypeAliasType('Many', 'list[N]'){N}
f = lambda d: TypeAdapter(Many).validate_python([{{}}])[0].m""",
    "bound": f"""{N}
T = TypeVar('T', bound=N)
class M(BaseModel, typing.Generic[T]):
    n: T
f = lambda d: M(n={{}}).n.m""",
    "adapter": f"{N}T = TypeAdapter(list[N])\nf = lambda d: T.validate_python([{{}}])[0].m",
    "quoted_adapter": f"T = TypeAdapter(list['N']){N}f = lambda d: T.validate_python([{{}}])[0].m",
    "adapter_config": """
T = TypeAdapter(str, config={'str_max_length': $})
def f(d):
    try:
        return len(T.validate_python('abc'))
    except ValueError:
        return 2""",
    "schema": """
import jsonschema
V = jsonschema.Draft7Validator({'maximum': $}, format_checker=jsonschema.FormatChecker())
f = lambda d: max(filter(V.is_valid, range(9)))""",
    "referenced_schema": """
import jsonschema, referencing.jsonschema
PART = referencing.jsonschema.DRAFT202012.create_resource({'maximum': $})
KNOWN = referencing.Registry().with_resources([('urn:a', PART), ('urn:b', PART)])
V = jsonschema.Draft202012Validator({'$ref': 'urn:a'}, registry=KNOWN)
f = lambda d: max(filter(V.is_valid, range(9)))""",
}
WHOLE_MODULE = {}


def run_all(folder, number, spare, seed):
    """Every case in one new process."""
    for name, code in (CASES | WHOLE_MODULE).items():
        text = FUTURE * (FUTURE in code) + HEAD + code.replace(FUTURE, "") + TAIL
        text = text.replace(" $", f" {number}").replace('"spare"', repr(spare))
        write(folder, {f"case_{name}.py": text})
    env = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", DRIVER, *(f"case_{name}" for name in CASES | WHOLE_MODULE)]
    found = json.loads(subprocess.check_output(command, cwd=folder, env=env))
    return {name.removeprefix("case_"): each for name, each in found.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    variants = {
        "first": (2, "a", "1"),
        "again": (2, "a", "2"),
        "edited": (3, "a", "1"),
        "unrelated": (2, "b", "1"),
    }
    return {name: run_all(tmp_path_factory.mktemp(name), *each) for name, each in variants.items()}


@pytest.mark.parametrize("case", CASES | WHOLE_MODULE)
def test_an_edit_counts_and_a_new_process_or_a_second_run_does_not(runs, case):
    first, again, edited = (runs[name][case] for name in ("first", "again", "edited"))
    assert (first["v"], edited["v"], first["built"]) == (2, 3, [1, 0])
    assert first["digest"] == again["digest"] != edited["digest"]


@pytest.mark.parametrize("case", CASES)
def test_the_rest_of_the_module_does_not_count(runs, case):
    assert runs["first"][case]["digest"] == runs["unrelated"][case]["digest"]
