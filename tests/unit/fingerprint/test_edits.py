"""Which edits of a project change its builder's fingerprint."""

import pytest

from tests.support.project import FILES, edited, fingerprint_in


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fingerprint_in(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Scales."""', '"""Other words."""  # and a comment'),
        ('    """Cleans."""\n', "\n\n"),
        ("self, item):\n", 'self, item: dict) -> dict:\n        """Doc."""\n\n'),
        ("offset: int = 1", "offset = 1"),
        ('"a": helpers.clean(', "'a' : helpers.clean(\n  "),
        ("UNUSED = 1", "UNUSED = 2"),
        ("SPARE = 1", "SPARE = 2"),
        ("def unreached():\n    return 1", "def unreached():\n    return 2"),
        ("RATE = 2", "RATE = 1 + 1"),
        ("timeout=10", "timeout=20, compare_content=True"),
        ("chunk_size = 50", "chunk_size = 60"),
        ('query={"a": 1}', "delete_orphans=True"),
        ('"two"))', '"two"), name="Other", store_process_time=False)'),
        ('"one"', '"elsewhere"'),
        ('"three"', '"elsewhere"'),
        ("Scale", "Renamed"),
        ("Base", "Renamed"),
        ("first-password", "rotated"),
        ("second-password", "rotated"),
        ("third-password", "rotated"),
        ('"LOGIN"', '"OTHER_LOGIN"'),
    ],
)
def test_what_does_not_count(original, tmp_path, old, new):
    assert fingerprint_in(tmp_path, edited(FILES, old, new)).digest == original.digest


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("+ self.offset", "- self.offset", "method unary_function"),
        ('item["a"] * 2', 'item["a"] * 3', "method unary_function"),
        ('token="a"', 'token="b"', "method unary_function"),
        ("?token=b", "?token=c", "method unary_function"),
        ('"live"', '"other"', "method unary_function"),
        ('"skip": True', '"skip": False', "method unary_function"),
        ('{**item, "skipped": None}', '{"skipped": None, **item}', "method unary_function"),
        ("n + 100", "n + 101", "method shift"),
        ("@rounded(2)", "@rounded(3)", "variable digits"),
        ("round(function", "max(function", "function acme.helpers.rounded.decorate.wrapper"),
        ("offset: int = 1", "offset: int = 2", "attribute offset"),
        ("hidden = 5", "hidden = 6", "attribute __hidden"),
        ('"abc"', '"abd"', "parameter tags"),
        ("import floor as", "import ceil as", "variable acme.job.whole"),
        ("Adder(30)", "Adder(31)", "variable adder"),
        ("n + self.amount", "n - self.amount", "function acme.helpers.Adder.add"),
        ("self.amount * 2", "self.amount * 3", "function acme.helpers.Adder.twice"),
        ("value * RATE", "value + RATE", "function acme.helpers.clean"),
        ("{value!r}", "{value!s}", "function acme.helpers.clean"),
        ("pad=5", "pad=6", "default acme.helpers.clean(pad)"),
        ("RATE = 2", "RATE = 2.0", "variable acme.helpers.RATE"),
        ('"first": 1, "second": 2', '"second": 2, "first": 1', "variable acme.helpers.RULES"),
        ("rates.csv", "other.csv", "variable acme.helpers.DATA"),
        ("Semaphore(3)", "Semaphore(4)", "variable acme.helpers.GATE"),
        ("return n + 1\n", "return n + 2\n", "function acme.helpers.increment"),
        ("def increment", "def renamed", "variable acme.helpers.STEPS"),
        ("n - 7", "n - 8", "function acme.helpers.cached"),
        ('"whole"', '"integer"', "function acme.helpers._"),
        ("n + 11", "n + 1", "function acme.late.tidy"),
        ("n + 12", "n + 1", "function acme.later.tidy"),
        ("n * 22", "n * 2", "function acme.by_name.double"),
        ("LIMIT = 40", "LIMIT = 41", "variable acme.config.LIMIT"),
        ("METRE = 1", "METRE = 2", "class acme.shapes.Unit"),
        ("self.name[0]", "self.name[1]", "function acme.shapes.Unit.short"),
        ("Optional[int] = 8", "Optional[str] = 8", "class acme.shapes.Box"),
        ("default_factory=list", "default_factory=set", "class acme.shapes.Box"),
        ("] = 9", "] = 10", "class acme.shapes.Slim"),
        ("y: int = 6", "y: int = 7", "attribute acme.shapes.Point._field_defaults"),
        ("total=False", "total=True", "class acme.shapes.Row"),
        ("left right", "right left", "attribute acme.shapes.Pair._fields"),
        ("Box(2)", "Box(3)", "variable acme.job.VALUES"),
        ("Point(1)", "Point(2)", "variable acme.job.VALUES"),
        ('"^a"', '"^b"', "variable acme.job.VALUES"),
        ('itemgetter("g")', 'itemgetter("h")', "variable acme.job.VALUES"),
        ('", ".join', '"; ".join', "variable acme.job.VALUES"),
        ("str.lower", "str.upper", "variable acme.job.VALUES"),
        ("range(200)", "range(1, 201)", "variable acme.job.VALUES"),
    ],
)
def test_what_counts_and_is_named(original, tmp_path, old, new, part):
    changed = fingerprint_in(tmp_path, edited(FILES, old, new))
    assert changed.digest != original.digest
    assert changed.parts[part] != original.parts[part]


def test_a_version_stands_in_for_the_code_but_not_for_values(tmp_path_factory):
    versioned = edited(FILES, "chunk_size = 50", "version = 1")

    def after(old, new):
        return fingerprint_in(tmp_path_factory.mktemp("v"), edited(versioned, old, new)).digest

    same = {
        after("RATE = 2", "RATE = 3"),
        after("Scale", "Renamed"),
        after("        match item", "        self.logger.info(self.source)\n        match item"),
        after("n + 100", "n + 101"),
    }
    others = {after("version = 1", "version = 2"), after('"abc"', '"x"'), after("t = 1", "t = 2")}
    assert (len(same), len(same | others)) == (1, 4)


def test_two_functions_of_one_name_are_told_apart(tmp_path):
    job = """
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
from one import scale as first
from two import scale as second
job = MapBuilder.from_function(lambda d: first(d) - second(d), MemoryStore(), MemoryStore())
"""
    scale = "def scale(d):\n    return d * RATE\nRATE = "
    files = {"job.py": job, "one.py": scale + "1", "two.py": scale + "2"}
    swapped = {**files, "one.py": files["two.py"], "two.py": files["one.py"]}
    one = fingerprint_in(tmp_path / "a", files, "job")
    assert one.digest != fingerprint_in(tmp_path / "b", swapped, "job").digest


@pytest.mark.parametrize(
    ("code", "old", "new"),
    [
        ("def top(d):\n    import gpu\n    return gpu.f()", "return 1", "return 2"),
        ("def top(d):\n    return globals()[d]\ndef other():\n    return 5", "5", "6"),
        ("def top(d):\n    return top.k\ntop.k = 5", "5", "6"),
        ("def m():\n    i = iter([5])\n    return lambda d: next(i)\ntop = m()", "5", "6"),
        ("exec('def top(d): return 5')", "5", "6"),
        ("class C:\n    def __call__(self, d):\n        return 5\ntop = C()", "5", "6"),
        ("class M(BaseModel):\n    n: int\ndef top(d):\n    return M(**d)", "n: int", "n: float"),
        ("class M(BaseModel):\n    n: int = Field(gt=5)\ntop = lambda d: M(**d)", "5", "6"),
        ("@validate_call\ndef top(d: int):\n    return d", "d: int", "d: float"),
    ],
)
def test_less_common_code(tmp_path, code, old, new):
    job = f"""
from pydantic import BaseModel, Field, validate_call
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
{code}
job = MapBuilder.from_function(top, MemoryStore(), MemoryStore())
"""
    files = {"job.py": job, "gpu.py": "import only_on_workers\ndef f():\n    return 1"}
    variants = [files, edited(files, "top", "renamed"), edited(files, old, new)]
    first, renamed, changed = (
        fingerprint_in(tmp_path / str(n), each, "job").digest for n, each in enumerate(variants)
    )
    assert first != changed
    assert first == renamed or "globals" in code
