"""A target's validator judges the user's fields, and the target holds nothing that it rejects."""

from datetime import datetime

import pytest
from maggma.validators import JSONSchemaValidator
from pydantic import AliasChoices, BaseModel, Field

from prefect_builders import FlatMapBuilder, MapBuilder
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores import JSONStore, MemoryStore
from tests.support.shop import column, docs
from tests.support.templates import Group, by_key


class Amount(BaseModel, extra="forbid"):
    a: int


class Dated(Amount):
    k: int
    last_updated: datetime
    state: str
    built: datetime = Field(alias="_bt")
    seconds: float = Field(validation_alias=AliasChoices("seconds", "_process_time"))


SCHEMA = {"properties": {"a": {"type": "integer"}}, "additionalProperties": False}
STRICT = pytest.mark.parametrize("validator", [Amount, Dated, JSONSchemaValidator(SCHEMA)])


@pytest.fixture
def source():
    store = MemoryStore(key="k")
    store.update(docs(3))
    return store


def amount(doc):
    return {"a": doc["a"]}


def spoiled(doc):
    return {"a": doc["a"], "typo": 1} if doc["k"] == 1 else amount(doc)


@STRICT
def test_a_validator_need_not_allow_for_what_a_template_adds(source, validator):
    target = MemoryStore(key="k", validator=validator)
    assert MapBuilder.from_function(amount, source, target).run().ok
    assert column(target, "a") == {0: 1, 1: 2, 2: 3}


def test_so_it_is_for_the_other_templates(source):
    class Total(BaseModel, extra="forbid"):
        g: int
        ks: list[int]
        total: int

    builders = [
        FlatMapBuilder.from_function(lambda d: [amount(d)], source, MemoryStore(validator=Amount)),
        by_key(source, MemoryStore(validator=Amount)),
        Group(source, MemoryStore(validator=Total), by="g"),
    ]
    assert [builder.run().built for builder in builders] == [3, 3, 2]


@STRICT
def test_a_users_stray_field_fails_its_item_and_leaves_the_target_valid(
    source, tmp_path, validator
):
    target = JSONStore(tmp_path / "target.json", read_only=False, key="k", validator=validator)
    builder = MapBuilder.from_function(spoiled, source, target)
    for built in (2, 0):
        report = builder.run()
        assert (report.built, report.failed) == (built, 1)
    [failure] = builder.failures()
    assert (failure.key, "typo" in failure.error) == (1, True)
    assert column(JSONStore(target.paths, key="k", validator=validator), "a") == {0: 1, 2: 3}


def test_a_failure_does_not_lose_its_batch_when_the_methods_are_called_by_hand(source):
    target = MemoryStore(key="k", validator=Amount)
    builder = MapBuilder.from_function(lambda doc: {"a": 2 // doc["k"]}, source, target)
    builder.update_targets([builder.process_item(item) for item in builder.get_items()])
    assert column(target, "a") == {1: 2, 2: 1}


def test_the_functions_own_state_is_validated(source):
    target = MemoryStore(key="k", validator=Amount)
    report = MapBuilder.from_function(lambda _: {"a": 1, "state": "NY"}, source, target).run()
    assert "state: Extra inputs" in report.failures[0].error


def test_every_field_of_a_document_that_no_template_built_is_validated():
    with pytest.raises(InvalidDocument, match="k: Extra inputs"):
        MemoryStore(key="k", validator=Amount).update({"k": 1, "a": 1})
