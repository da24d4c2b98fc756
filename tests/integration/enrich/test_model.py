"""A short run of the model of enrichers, on each kind of store that plans in its own way."""

import pytest

from tests.support.model_of_enrichers import run_project
from tests.support.tiny import tiny_limits


@pytest.mark.parametrize(("kind", "seed"), [("sqlite", 0), ("mongo", 1), ("replicated", 2)])
def test_enrichers_stay_right_beside_an_application(request, kind, seed):
    tally = run_project(request.getfixturevalue(kind), seed, steps=25)
    assert tally["green"] > 1
    assert tally["killed"] + tally["overtaken"] > 0


def test_no_result_depends_on_a_limit(sqlite):
    with tiny_limits(0):
        assert run_project(sqlite, 3, steps=30)["green"] > 1
