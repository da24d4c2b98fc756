"""`error_details=False`: Prefect learns where an error was raised, and no value."""

import sqlite3
import uuid
from contextlib import closing
from typing import Literal

import pydantic
import pytest

from prefect_builders import BuildFailed, MapBuilder, builder_flow, pipeline_flow
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from prefect_builders.withholding import is_withholding
from tests.support.servers import wait_for
from tests.support.shop import Double


def tables_with(server, text):
    with closing(sqlite3.connect(f"file:{server.home}/prefect.db?mode=ro", uri=True)) as database:
        return {line.split('"')[1] for line in database.iterdump() if text in line}


def refuse(item):
    raise ValueError(f"cannot reach {item['k']}")


def refuse_batch(items):
    return [refuse(item) for item in items]


def reducer(key, values):
    return {}


def has_nobody(target):
    raise AssertionError(f"found {target.distinct('k')}")


def test_prefect_gets_only_the_type_and_the_place(prefect, mongo):
    email = f"{uuid.uuid4().hex}@example.org"
    people = mongo("people", key="k")
    people.update([{"k": email, "a": 1}, {"k": f"2{email}", "a": 2}])
    quiet = {"error_details": False}
    failing = MapBuilder.from_batch_function(
        refuse_batch, people, mongo("batched", key="k"), retry_failed=False, **quiet
    )
    builders = [
        MapBuilder.from_function(
            lambda item: {}, people, mongo("checked", key="k"), checks=[has_nobody], **quiet
        ),
        MapReduceBuilder(people, mongo("reduced", key="k"), [refuse], reducer, **quiet),
        Double(people, mongo("by_hand", key="k"), hook=lambda _, k: refuse({"k": k}), **quiet),
    ]
    settings = {"workers": 1, "retries": 1, "retry_delay": 0}
    flow = builder_flow(failing, **settings)
    flow(plan_only=True)
    for _ in range(2):  # The second run reports the first one's failures.
        with pytest.raises(BuildFailed, match=r"ValueError: \(withheld\) \(test_error_details.py:"):
            flow()
    with pytest.raises(BuildFailed):
        pipeline_flow(builders, **settings)()
    assert not is_withholding()
    assert [email in failure.error for failure in failing.failures()] == [True, True]

    # By default the message does arrive, which also shows that all before it has arrived.
    other = f"{uuid.uuid4().hex}@example.org"
    people.update({"k": other})
    target = mongo("plain", key="k")
    with pytest.raises(BuildFailed):
        builder_flow(
            MapBuilder.from_function(refuse, people, target, query={"k": other}), **settings
        )()
    wait_for(lambda: {"log", "events", "artifact", "task_run_state"} <= tables_with(prefect, other))
    assert tables_with(prefect, email) == set()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Person(pydantic.BaseModel):
    age: int
    friends: dict[str, int]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def wrapping(item):
    try:
        return Person(age=item["age"])
    except pydantic.ValidationError as error:
        raise RuntimeError(f"bad person: {error}") from error


@pytest.mark.parametrize("function", [lambda item: Person(**item), wrapping])
def test_a_pydantic_error_quotes_no_value(function):
    email = "ada@example.org"
    people = MemoryStore(key="k")
    people.update({"k": 1, "age": email, "friends": {email: email}, "pet": {"kind": email}})
    [failure] = MapBuilder.from_function(function, people, MemoryStore(key="k")).run().failures
    assert "valid integer" in failure.error
    assert email not in failure.error
