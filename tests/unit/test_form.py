import math
from typing import Literal, Optional

import pytest
from prefect.exceptions import ParameterTypeError

from prefect_builders import ConfigurationError, Lookup, MapBuilder, builder_flow
from prefect_builders.builders import Options
from prefect_builders.flows.form import RUN_FIELDS, Form
from prefect_builders.stores import MemoryStore, MongoStore


class Priced(MapBuilder):
    """Prices items.

    Parameters
    ----------
    multiplier : float
        What to multiply by.
        It may be a fraction.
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
    assert fields["multiplier"]["description"].startswith("What to multiply by. It may be a")
    assert fields["rounding"]["enum"] == ["up", "down"]
    types = [fields[name]["type"] for name in ("multiplier", "label", "exact", "chunks", "query")]
    assert types == ["number", "string", "boolean", "integer", "object"]
    assert "real target" in fields["limit"]["description"]


def test_a_value_that_the_code_sets_is_no_default_on_the_form(builder):
    fields = builder_flow(builder, chunks=3).parameters.properties
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    assert set(defaults.values()) == {False}
    assert defaults.keys() >= {"full", "take_over", "allow_deletes", "keep_results"}
    assert fields["retry_failed"]["enum"] == fields["exact"]["enum"] == [True, False]
    assert "was 3 at the last deploy" in fields["chunks"]["description"]


def test_a_field_left_alone_means_the_value_in_the_code(builder):
    flow, form = builder_flow(builder), Form(Options(chunks=3), builder)
    answers = flow.validate_parameters({"multiplier": None})
    assert (form.options(answers), form.builder(answers)) == (Options(chunks=3), builder)
    answers = flow.validate_parameters({"retry_failed": False, "query": '{"k": 1}'})
    assert form.options(answers) == Options(chunks=3, retry_failed=False, query={"k": 1})


@pytest.mark.parametrize(
    "doc", ["Args:\n    rate: Both\n        lines.", "It.\n\n:param rate: Both\n    lines."]
)
def test_other_docstring_styles_and_annotations_as_text(doc):
    class Rated(MapBuilder):
        def __init__(self, source: "Unknown", target, rate: "Optional[int]" = None, timeout=5):  # noqa: F821, UP045
            super().__init__(source, target, timeout=timeout)

        __init__.__doc__, unary_function = doc, dict

    fields = builder_flow(Rated(MemoryStore(), MemoryStore())).parameters.properties
    assert (fields["rate"]["type"], "timeout" in fields) == ("integer", False)
    assert fields["rate"]["description"].startswith("Both lines.")


def test_an_option_of_one_run_is_not_a_setting_of_the_flow(builder):
    with pytest.raises(ConfigurationError, match="take_over is chosen for each run"):
        builder_flow(builder, take_over=True)


def test_no_field_is_a_secret_a_place_or_code(builder):
    ours = {*RUN_FIELDS, "plan_only", "release_action"}
    own = set(builder_flow(builder).parameters.properties) - ours
    assert own == {"multiplier", "rounding", "label", "exact", "field", "region"}


def test_no_field_is_the_password_of_a_maggma_store():
    from maggma import builders, stores

    class Copy(builders.CopyBuilder):
        def __init__(self, user="ann", pw="maggma-form-password"):
            self.user, self.pw = user, pw
            source = stores.MongoStore("shop", "items", username=user, password=pw)
            super().__init__(source, stores.MemoryStore())

    assert set(builder_flow(Copy()).parameters.properties) - {*RUN_FIELDS, "plan_only"} == {"user"}


@pytest.mark.parametrize(
    "answers",
    [
        {"multiplier": "many"},
        {"multiplier": math.nan},
        {"multiplier": {"@module": "math", "@class": "sqrt"}},
        {"rounding": "sideways"},
        {"limit": 0},
        {"workers": 10**6},
        {"query": 3},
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


def test_a_look_up_is_described_and_an_answer_cannot_move_it():
    class Converted(MapBuilder):
        unary_function = dict

        def __init__(self, source, target, year: int = 2020, archive: bool = False):
            rates = Lookup(MongoStore("shop", f"rates_{year}"), on="currency")
            super().__init__(source, target, lookups={"rate": rates}, archive=archive)

    flow = builder_flow(builder := Converted(MemoryStore("items"), MemoryStore("converted")))
    assert "` shop.rates_2020 ` and writes" in flow.description
    assert "archive" not in flow.parameters.properties
    with pytest.raises(ConfigurationError, match="would change a store"):
        Form(Options(), builder).builder({"year": 2021})


def test_a_query_cannot_hold_code():
    with pytest.raises(ConfigurationError, match="runs code"):
        Form(Options()).options({"query": {"$or": [{"$where": "true"}]}})
