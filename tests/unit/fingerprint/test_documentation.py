"""Docstrings and annotations count wherever the code, or a library, may look at them."""

import pytest

from tests.support.project import fingerprint_in

JOB = """
import dataclasses, enum, inspect, json, typing
from typing import get_type_hints as hints
from pydantic import BaseModel, Field, TypeAdapter
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
{code}
job = globals().get("Own", MapBuilder)
stores = MemoryStore(), MemoryStore()
job = job.from_function(f, *stores, {options}) if job is MapBuilder else job(*stores, {options})
"""
SCHEMA = "\nf = lambda d: json.dumps(M.model_json_schema())"
OUTPUT = "class Out(BaseModel):\n    n: str = '$'\n"

# The word in the place of `$` is edited.
LOOKED_AT = {
    "own docstring": "def f(d):\n    '$'\n    return f.__doc__",
    "a helper's docstring": "def ask():\n    '$'\nf = lambda d: ask.__doc__",
    "getdoc": "def ask():\n    '$'\nf = lambda d: inspect.getdoc(ask)",
    "a decorator": "def llm(g):\n    return lambda d: g.__doc__\n@llm\ndef f(d):\n    '$'",
    "a method": "class Own(MapBuilder):\n    def unary_function(self, d):\n        '$'\n"
    "        return self.unary_function.__doc__",
    "the builder": "class Own(MapBuilder):\n    '$'\n    def unary_function(self, d):\n"
    "        return self.__doc__",
    "the module": "__doc__ = '$'\nf = lambda d: __doc__",
    "a tool": "def tool():\n    '$'\nf = lambda d: json.dumps(d, default=tool)",
    "a list of tools": "def tool():\n    '$'\nTOOLS = [tool]\nf = lambda d: json.dumps(TOOLS)",
    "a tool's annotation": "def tool(unit: typing.Literal['$']): pass\nf = lambda d: repr(tool)",
    "an inner tool": "def f(d):\n    def tool():\n        '$'\n    return repr(tool)",
    "an inner tool's model": OUTPUT + "def f(d):\n    def tool(a: Out): pass\n    return tool",
    "an inner model": "def f(d):\n    class M(BaseModel):\n        '$'\n    return M",
    "a model": "class M(BaseModel):\n    '$'" + SCHEMA,
    "a nested model": "class N(BaseModel):\n    '$'\nclass M(BaseModel):\n    n: N" + SCHEMA,
    "an enum": "class N(enum.Enum):\n    '$'\n    A = 1\nclass M(BaseModel):\n    n: N" + SCHEMA,
    "a dataclass": "@dataclasses.dataclass\nclass M:\n    '$'\nf = lambda d: TypeAdapter(M)",
    "examples": "class M(BaseModel):\n    n: str = Field(examples=['$'])" + SCHEMA,
    "a title": "class M(BaseModel):\n    n: str = Field(title='$')" + SCHEMA,
    "extra": "class M(BaseModel):\n    n: str = Field(json_schema_extra={'a': '$'})" + SCHEMA,
    "a model's extra": "class M(BaseModel, json_schema_extra={'a': '$'}):\n    n: str" + SCHEMA,
    "get_type_hints": OUTPUT + "def f(d) -> Out:\n    return typing.get_type_hints(f)['return']()",
    "an alias of it": OUTPUT + "def f(d) -> 'Out':\n    return hints(f)['return']()",
    "a signature": OUTPUT + "def f(d) -> Out:\n    return inspect.signature(f).return_annotation",
}
ONLY_CALLED = {
    "the function": "def f(d: typing.Literal['$']):\n    '$'\n    return d",
    "a helper": OUTPUT + "def helper(d) -> Out:\n    '$'\nf = lambda d: helper(d)",
    "a method": "class Own(MapBuilder):\n    '$'\n    def unary_function(self, d):\n        '$'",
}


def digests(folder, code, options=""):
    files = (
        {"job.py": JOB.format(code=code.replace("$", word), options=options)} for word in "aab"
    )
    return [fingerprint_in(folder / str(n), each, "job").digest for n, each in enumerate(files)]


@pytest.mark.parametrize("case", LOOKED_AT)
def test_what_may_be_looked_at_counts(tmp_path, case):
    first, again, edited = digests(tmp_path, LOOKED_AT[case])
    assert first == again != edited


@pytest.mark.parametrize("case", ONLY_CALLED)
def test_the_documentation_of_what_is_only_called_does_not(tmp_path, case):
    assert len(set(digests(tmp_path, ONLY_CALLED[case]))) == 1


def test_a_version_stands_in_for_documentation_too(tmp_path):
    assert len(set(digests(tmp_path, LOOKED_AT["own docstring"], "version=1"))) == 1


@pytest.mark.parametrize(("options", "different"), [("", 2), (", version=1", 1)])
def test_that_of_a_tracked_module_counts(tmp_path, options, different):
    code = "def plugin():\n    '$'\nf = lambda d: d"
    assert len(set(digests(tmp_path, code, "track=['job']" + options))) == different
