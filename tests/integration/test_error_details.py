"""`error_details=False`: Prefect learns where an error was raised, and no value."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import Literal

import pydantic
import pytest

from prefect_builders import BuildFailed, CopyBuilder, MapBuilder, builder_flow, pipeline_flow
from prefect_builders.flows.watch import watch_flow
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from prefect_builders.withholding import is_withholding
from tests.support.operating import Api, poll, tables_with, unique
from tests.support.pages import events_of, heading, page
from tests.support.servers import wait_for
from tests.support.shop import Double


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


def refuse_edited(item):
    return refuse(item) if item["a"] < 0 else {"a": item["a"]}


def has_no_large_value(target):
    assert not target.count({"a": 100}), f"found {target.distinct('k')}"


def test_a_watch_withholds_details_in_every_round(prefect, replicated):
    email = f"{uuid.uuid4().hex}@example.org"
    name = unique("watched")
    people = replicated("people", key="k")
    people.update([{"k": email, "a": 1}, {"k": f"2{email}", "a": 2}])
    quiet = {"error_details": False}
    builders = [
        MapBuilder.from_function(
            refuse_edited, people, replicated(unique("mapped"), key="k"), name=f"{name}1", **quiet
        ),
        CopyBuilder(
            people,
            replicated(unique("checked"), key="k"),
            checks=[has_no_large_value],
            name=f"{name}2",
            **quiet,
        ),
        Double(
            people,
            replicated(unique("by_hand"), key="k"),
            hook=lambda _, k: refuse({"k": k}),
            **quiet,
        ),
    ]
    builders[2].name = f"{name}3"
    settings = {"workers": 1, "retries": 0, "retry_delay": 0.2}
    flow = watch_flow(pipeline_flow(builders, name=name, **settings))

    def failing_message(builder):
        resource = f"prefect-builders.builder.{builder.name}"
        first, *_ = events_of(api, resource, prefix="prefect-builders.watch.failing")
        return first["payload"]["message"]

    with closing(Api(prefect)) as api, ThreadPoolExecutor() as threads:
        ended = threads.submit(copy_context().run, flow, return_state=True)
        [run] = poll(lambda: api.post("flow_runs/filter", flows={"name": {"any_": [name]}}))
        try:
            poll(lambda: all(heading(api, each.target) == "Fresh" for each in builders[:2]))
            people.update([{"k": email, "a": -1}, {"k": f"2{email}", "a": 100}])
            mapped, checked, by_hand = map(failing_message, builders)
        finally:
            api.set_state(run["id"], "CANCELLING", "Cancelling")
        assert ended.result().is_cancelled()
        assert "ValueError: (withheld)" in page(api, builders[0].target)
    assert "ValueError: (withheld) (test_error_details.py:" in mapped
    assert "AssertionError: (withheld)" in checked
    assert "ValueError: (withheld)" in by_hand
    assert [email in failure.error for failure in builders[0].failures()] == [True]
    wait_for(lambda: "log" in tables_with(prefect, f"Failing, and trying again. {name}1"))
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
