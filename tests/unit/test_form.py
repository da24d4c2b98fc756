import math
from typing import Literal

import pytest
from prefect.exceptions import ParameterTypeError

from prefect_builders import ConfigurationError, MapBuilder, builder_flow
from prefect_builders.builders import Options
from prefect_builders.flows.form import RUN_FIELDS, Form
from prefect_builders.stores import MemoryStore, MongoStore


class Priced(MapBuilder):
    """Prices items.

    Parameters
    ----------
    multiplier : float
        What to multiply by.
    """

    def __init__(
        self,
        source,
        target,
        multiplier: float = 2,
        rounding: Literal["up", "down"] = "up",
        label: "str | None" = None,
        exact=False,
        field="k",
        region="eu",
        ceiling=math.inf,
        rates=(1, 2),
        token: str | None = None,
        API_KEY="form-key",
        service="https://ann:form-password@localhost",
        model_class="Forest",
        scorer="math.sqrt",
        output_path="prices",
        **kwargs,
    ):
        self.multiplier, self.scale = multiplier, multiplier * 100
        self.lookup = MongoStore("shop", f"rates_{region}")
        source.key = field
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return item


@pytest.fixture
def builder():
    return Priced(MemoryStore("items", key="k"), MemoryStore("priced", key="k"))


def test_fields_are_typed_and_described(builder):
    fields = builder_flow(builder, chunks=3).parameters.properties
    assert all(field["description"] for field in fields.values())
    assert fields["multiplier"].items() >= {"type": "number", "default": 2}.items()
    assert fields["multiplier"]["description"] == "What to multiply by."
    assert fields["rounding"]["enum"] == ["up", "down"]
    assert (fields["exact"]["type"], fields["chunks"]["default"]) == ("boolean", 3)


def test_no_field_is_a_secret_a_place_or_code(builder):
    own = set(builder_flow(builder).parameters.properties) - set(RUN_FIELDS)
    assert own == {"multiplier", "rounding", "label", "exact", "field", "region"}


def test_no_field_is_the_password_of_a_maggma_store():
    from maggma import builders, stores

    class Copy(builders.CopyBuilder):
        def __init__(self, user="ann", pw="maggma-form-password"):
            self.user, self.pw = user, pw
            source = stores.MongoStore("shop", "items", username=user, password=pw)
            super().__init__(source, stores.MemoryStore())

    assert set(builder_flow(Copy()).parameters.properties) - set(RUN_FIELDS) == {"user"}


@pytest.mark.parametrize(
    "answers",
    [
        {"multiplier": "many"},
        {"multiplier": math.nan},
        {"multiplier": {"@module": "math", "@class": "sqrt"}},
        {"rounding": "sideways"},
        {"limit": 0},
        {"workers": 10**6},
        {"query": "k"},
    ],
)
def test_bad_values_are_refused(builder, answers):
    with pytest.raises(ParameterTypeError):
        builder_flow(builder).validate_parameters(answers)


def test_an_answer_goes_through_the_constructor_and_leaves_the_original(builder):
    changed = Form(Options(), builder).builder({"multiplier": 5})
    assert (changed.multiplier, changed.scale, builder.scale) == (5, 500, 200)


@pytest.mark.parametrize("answers", [{"region": "us"}, {"field": "other"}])
def test_an_answer_cannot_change_a_store(builder, answers):
    with pytest.raises(ConfigurationError, match="would change a store"):
        Form(Options(), builder).builder(answers)
    assert builder.sources[0].key == "k"


def test_a_query_cannot_hold_code():
    with pytest.raises(ConfigurationError, match="runs code"):
        Form(Options()).options({"query": {"$or": [{"$where": "true"}]}})
