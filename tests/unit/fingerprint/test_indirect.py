"""Code and values that a function reaches without naming them as variables."""

import json
import os
import subprocess
import sys

import pytest

from prefect_builders import ConfigurationError
from tests.support.project import fingerprint_in, importable, write

HEAD = """
import dataclasses, decimal, functools, sys, typing
from typing import Annotated, NamedTuple, Optional, TypeVar, Union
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
TABLE = """
import pandas as pd
LIMIT, KEY = $, 'k'
table = lambda: pd.DataFrame({'x': range(9)})
"""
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
    "adapter_with_validator": """
Number = Annotated[int, Field(gt=0), pydantic.AfterValidator(lambda n: n * $)]
T = TypeAdapter(dict[str, Number | None])
f = lambda d: T.validate_python({'a': 1})['a']""",
    "extended_schema": """
import jsonschema
def most(validator, value, instance, schema):
    if instance > $:
        yield jsonschema.ValidationError('too large')
V = jsonschema.validators.extend(jsonschema.Draft7Validator, {'most': most})({'most': True})
f = lambda d: max(filter(V.is_valid, range(9)))""",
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
    "subclasses": """
class Rule: pass
class A(Rule):
    def go(self): return $
f = lambda d: Rule.__subclasses__()[0]().go()""",
    "subclasses_of_subclasses": """
class Rule: pass
class A(Rule): pass
@dataclasses.dataclass(slots=True)
class B(A):
    m: int = $
def below(kind):
    return [each for sub in kind.__subclasses__() for each in (sub, *below(sub))]
f = lambda d: below(Rule)[-1]().m""",
    "init_subclass": """
class Rule:
    known = []
    def __init_subclass__(cls): Rule.known.append(cls)
class A(Rule):
    m = $
f = lambda d: Rule.known[0].m""",
    "decorator": """
RULES = []
@RULES.append
def rule(): return $
f = lambda d: RULES[0]()""",
    "single_dispatch": """
@functools.singledispatch
def f(d): return 0
@f.register
def _(d: dict): return $""",
    "query": f"{TABLE}f = lambda d: len(table().query('x < @LIMIT'))",
    "formatted_query": f"{TABLE}f = lambda d: len(table().query(f'x + {{d[KEY]}} < @LIMIT'))",
    "query_in_a_dict": f"{TABLE}Q = {{0: 'x<@LIMIT'}}\nf = lambda d: len(table().query(Q[0]))",
    "table_eval": f"{TABLE}h = lambda: LIMIT\nf = lambda d: int(table().eval('x + @h()')[0])",
    "confined_eval": "M = $\nf = lambda d: eval('m', {'m': M})",
    "other_module": "f = lambda d: $ + ('nothing' in sys.modules) + bool(sys.modules.get('none'))",
}
R0 = "def r0(): return $\n"
WHOLE_MODULE = {
    "sys_modules": R0 + "f = lambda d: getattr(sys.modules[__name__], f'r{d[\"k\"]}')()",
    "imported_inside": f"""{R0}
def f(d):
    from sys import modules
    return vars(modules.get(__name__))['r' + str(d['k'])]()""",
    "imported_above": f"from sys import modules\n{R0}f = lambda d: vars(modules[__name__])['r0']()",
    "module_in_a_variable": R0 + "THIS = sys.modules[__name__]\nf = lambda d: vars(THIS)['r0']()",
    "function_globals": R0 + "f = lambda d: f.__globals__['r0']()",
    "eval": R0 + "RULE = 'r0() + k'\nf = lambda d: eval(RULE, None, d)",
    "exec": R0 + "def f(d):\n    exec('d.update(v=r0())')\n    return d['v']",
    "pandas_eval": f"{TABLE}f = lambda d: int(pd.eval('LIMIT + 0'))",
    "computed_query": f"{TABLE}N = 'LIMIT'\nf = lambda d: len(table().query(f'x < @{{N}}'))",
    # What is registered with a library counts when its module is tracked.
    "accessor": f"""{TABLE}TRACK = [__name__]
@pd.api.extensions.register_dataframe_accessor('mine')
class Mine:
    def __init__(self, table): self.m = $
f = lambda d: table().mine.m""",
    "yaml_constructor": """
from ruamel.yaml import YAML, SafeConstructor
TRACK = [__name__]
SafeConstructor.add_constructor('!x', lambda loader, node: $)
f = lambda d: YAML(typ='safe').load('!x 1')""",
    "decimal_context": """
TRACK = [__name__]
decimal.DefaultContext.prec = decimal.getcontext().prec = $
f = lambda d: len(str(decimal.Decimal(1) / 7)) - 2""",
}


def run_all(folder, number, spare, seed):
    """Every case in one new process."""
    for name, code in (CASES | WHOLE_MODULE).items():
        text = FUTURE * (FUTURE in code) + HEAD + code.replace(FUTURE, "") + TAIL
        text = text.replace(" $", f" {number}").replace('"spare"', repr(spare))
        write(folder, {f"case_{name}.py": text})
    env = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
    # The decimal context counts for every builder after it, and would hide a missed edit.
    names = sorted(CASES | WHOLE_MODULE, key=lambda name: name == "decimal_context")
    command = [sys.executable, "-c", DRIVER, *(f"case_{name}" for name in names)]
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


@pytest.mark.parametrize("module", ["rules", "sys.modules['rules']"])
@pytest.mark.parametrize("use", ["getattr({}, d['k'])", "vars({})[d['k']]", "{}.__dict__[d['k']]"])
def test_a_helper_that_is_picked_from_another_module_counts(tmp_path, module, use):
    job = f"{HEAD}import rules\nf = lambda d: {use.format(module)}(){TAIL}"
    variants = [{"job.py": job, "rules.py": R0.replace("$", n)} for n in "23"]
    old, new = (fingerprint_in(tmp_path / str(n), each, "job") for n, each in enumerate(variants))
    assert old.parts["function rules.r0"] != new.parts["function rules.r0"]


def test_a_loaded_module_whose_name_is_computed_must_be_declared(tmp_path):
    job = f"{HEAD}f = lambda d: sys.modules[d['k']].rule(){TAIL}"
    write(tmp_path, {"job.py": job})
    with importable(tmp_path), pytest.raises(ConfigurationError, match="whose name it computes"):
        __import__("job").job.run()
