"""Which fields `verify` and `diff` call changed."""

import pytest

from prefect_builders.engine.inspection.differences import field_changes
from prefect_builders.stores import MemoryStore


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (1, 1, []),
        (1, 2, ["box.0.n"]),
        (1, 1.0, ["box.0.n"]),
        (1, True, ["box.0.n"]),
        (float("nan"), float("nan"), []),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, []),
    ],
)
def test_a_nested_value_is_compared_with_its_type(old, new, changed):
    stored = {"box": [{"n": old, "same": "x"}]}
    built = {"box": [{"n": new, "same": "x"}]}
    assert [each.path for each in field_changes(MemoryStore(), stored, built)] == changed
