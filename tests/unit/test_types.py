"""What a user's own type checker makes of our signatures."""

import inspect

import pytest

from prefect_builders import GroupBuilder, MapBuilder
from prefect_builders.builders import settings
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.engine.options import OPTIONS, PlanOptions, RunOptions, Scope, options_in


def keywords_of(kind):
    """The optional keywords of a class's constructor, and of those of its base classes."""
    constructors = [
        vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)
    ]
    found = [each for init in constructors for each in inspect.signature(init).parameters.values()]
    return {each.name for each in found if each.default is not each.empty}


def test_the_typed_options_are_the_real_ones():
    assert PlanOptions.__optional_keys__ == options_in(Scope.PLAN).keys()
    assert RunOptions.__optional_keys__ == OPTIONS.keys() - {"workers", "retries", "retry_delay"}


@pytest.mark.parametrize(
    ("typed", "kind", "named"),
    [
        (settings.MapSettings, MapBuilder, set()),
        (settings.GroupSettings, GroupBuilder, {"grouping_properties", "grouping_keys"}),
        (settings.MapReduceSettings, IncrementalBuilder, set()),
    ],
)
def test_the_typed_settings_are_the_real_ones(typed, kind, named):
    assert typed.__optional_keys__ == keywords_of(kind) - named
