"""A worker process gives the result that the function gives in the process that made it."""

import json
import subprocess
import sys

import pytest

from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND

RULES = """
import functools, os, threading, time
from pydantic import SecretStr
from prefect_builders.stores import MemoryStore

RATE, REGISTRY, NOTHING, CLIENT, LOCK = 1, {}, object(), None, threading.Lock()
TABLE = MemoryStore(key="k")

class Client:
    def __init__(self, url):
        self.url, self.pipe = url, (each for each in ())

SERVICE = Client("default")

DATABASE, SALT = None, SecretStr("development")
PROCESS = os.getpid()
REQUIRED, NAMES = {"a": NOTHING}, {}

class Names:
    def __init__(self, store, names):
        self.store, self.names = store, names

    def load(self):
        self.names["loaded"] = self.store.count()

class Throttled(Client):
    def __init__(self):
        self.last = time.monotonic()
        super().__init__("throttled")

LOADER, API = Names(MemoryStore(key="k"), NAMES), Throttled()

class Options:
    rate = 1

class Holder:
    def __init__(holder, options):
        holder.options = options

options = Options()
HOLDER = Holder(options)

def open_database():
    global DATABASE
    DATABASE = Client("opened")

@functools.cache
def settings():
    return Rule()

def loaded():
    LOADER.load()
    return NAMES.pop("loaded")

class Rule:
    weight = 1

def times(factor):
    return lambda a: a * factor

scale = times(1)

@functools.singledispatch
def spelt(value):
    return "other"

def rate():
    return RATE

def registered():
    return sorted(REGISTRY)

def weight():
    return Rule.weight

def kinds():
    return [each.__name__ for each in Rule.__subclasses__()]

def scaled():
    return scale(2)

def rows():
    return TABLE.count()

def is_unset(value=NOTHING):
    with LOCK:
        return value is NOTHING

def client():
    global CLIENT
    CLIENT = CLIENT or Client("lazy")
    return CLIENT.url

def service():
    return SERVICE.url
"""
PLUGIN = """
{import_rules}

rules.REGISTRY["plugin"] = len

class {name}(rules.Rule):
    pass

@rules.spelt.register
def _(value: int):
    return "number"
"""
BUILD = """
import decimal, json, os, sys
import pandas
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore
{imports}

rules.RATE, rules.Rule.weight, rules.scale = 3, 4, rules.times(5)
rules.TABLE.update({{"k": 0}})
rules.client()
rules.options.rate = 6
rules.SALT, rules.REQUIRED["b"] = rules.SecretStr("production"), rules.NOTHING
decimal.getcontext().prec = 3
LIMIT = 2

class Shape:
    pass

class Square(Shape):
    pass

def five():
    return 5

def imported_late():
    {late_import}
    return late.RATE

CASES = {{
    "a variable": lambda: rules.RATE,
    "a variable that a helper reads": lambda: rules.rate(),
    "a module that a function imports": imported_late,
    "a registry": lambda: rules.registered(),
    "a class attribute": lambda: rules.weight(),
    "plugins": lambda: rules.kinds(),
    "a dispatch": lambda: rules.spelt(1),
    "a closure": lambda: rules.scaled(),
    "a store": lambda: rules.rows(),
    "a sentinel": lambda: rules.is_unset(),
    "a lazy client": lambda: rules.client(),
    "a shared object": lambda: [rules.options.rate, rules.HOLDER.options.rate],
    "a secret": lambda: rules.SALT.get_secret_value(),
    "a sentinel in a dict": lambda: [v is rules.NOTHING for v in rules.REQUIRED.values()],
    "a dict that an object shares": lambda: rules.loaded(),
    "a value of each process": lambda: rules.PROCESS == os.getpid(),
    "a client of each process": lambda: rules.API.url,
    "decimals": lambda: str(decimal.Decimal(1) / 3),
    "subclasses": lambda: len(Shape.__subclasses__()),
    "a pandas query": lambda: len(pandas.DataFrame({{"x": range(9)}}).query("x < @LIMIT")),
}}
{more}

def build(doc):
    return {{"found": {{name: case() for name, case in CASES.items()}}}}

source = SQLiteStore("x.db", "source", key="k")
source.update({{"k": 0}})
__builder__ = MapBuilder.from_function(build, source, SQLiteStore("x.db", "t", key="k"), timeout=60)
__builder__.untracked = {untracked}
open("expected.json", "w").write(json.dumps(build({{}})["found"]))
if __name__ == "__main__":
    __builder__.run()
"""
BY_TEXT = """
CASES = {
    "globals": lambda: "fi" + "ve" in globals(),
    "eval": lambda: eval("five()"),
    "its module": lambda: hasattr(sys.modules[__name__], "fi" + "ve"),
}
"""


def run(folder, package, command, more=""):
    home = folder / package
    home.mkdir(exist_ok=True)
    prefix = f"from {package} " if package else ""
    if package:
        (home / "__init__.py").touch()
    (home / "rules.py").write_text(RULES)
    for name in ("Second", "First"):
        plugin = PLUGIN.format(import_rules=f"{prefix}import rules", name=name)
        (home / f"{name.lower()}.py").write_text(plugin)
    imports, late = f"{prefix}import rules, second, first", f"{prefix}import rules as late"
    untracked = ["RATE", "CLIENT", "PROCESS", "last"] if more in ("", BY_TEXT) else []
    script = BUILD.format(imports=imports, late_import=late, more=more, untracked=untracked)
    (folder / "build.py").write_text(script)
    return subprocess.run(
        [*command, "build.py"], cwd=folder, capture_output=True, text=True, check=False
    )


def found(folder):
    with SQLiteStore(folder / "x.db", "t", key="k") as target:
        return target.query_one()["found"]


@pytest.mark.parametrize("command", [[COMMAND, "run", "--local"], [sys.executable]])
@pytest.mark.parametrize(("package", "more"), [("acme", ""), ("", ""), ("acme", BY_TEXT)])
def test_a_worker_finds_what_the_builders_file_set_up(tmp_path, package, command, more):
    done = run(tmp_path, package, command, more)
    assert done.returncode == 0, done.stdout + done.stderr
    assert found(tmp_path) == json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize(
    ("change", "use", "name"),
    [
        ("rules.SERVICE = rules.Client('production')", "rules.service()", "SERVICE"),
        ("rules.open_database()", "bool(rules.DATABASE)", "DATABASE"),
        ("rules.settings().weight = 3", "rules.settings().weight", "settings"),
        ("rules.spelt.register(str, len)", "rules.spelt('abc')", "spelt"),
    ],
)
def test_a_change_that_cannot_follow_stops_the_run(tmp_path, change, use, name):
    more = f"{change}\nCASES = {{'': lambda: {use}}}"
    done = run(tmp_path, "acme", [COMMAND, "run", "--local"], more)
    assert done.returncode
    assert f"acme.rules.{name} was changed after its module" in " ".join(done.stderr.split())


HAND_WRITTEN = """
from prefect_builders import Builder

rules.SERVICE = rules.Client("production")

class ByHand(Builder):
    build_mode = {mode!r}

    def get_items(self):
        return [0]

    def process_item(self, item):
        return {{"k": item, "found": rules.service()}}

    def update_targets(self, items):
        self.targets[0].update(items)

__builders__ = ByHand([], [SQLiteStore("x.db", "t", key="k")])
"""


def test_it_stops_a_hand_written_builder_too_unless_that_runs_in_one_process(tmp_path):
    command = [COMMAND, "run", "--local"]
    done = run(tmp_path, "acme", command, HAND_WRITTEN.format(mode=None))
    assert done.returncode
    assert "acme.rules.SERVICE was changed" in " ".join((done.stdout + done.stderr).split())
    assert not run(tmp_path, "acme", command, HAND_WRITTEN.format(mode="one process")).returncode
    assert found(tmp_path) == "production"
