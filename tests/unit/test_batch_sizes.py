"""A builder learns the size of batch that its service takes."""

import pytest

from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import docs


def builder_for(is_refused, count=1000, **options):
    source = MemoryStore(key="k")
    source.update(docs(count))

    def embed(items):
        if is_refused(items):
            raise ValueError("refused")
        return [{}] * len(items)

    target = MemoryStore(key="k")
    return MapBuilder.from_batch_function(
        embed, source, target, untracked=["is_refused"], **options
    )


@pytest.mark.parametrize("most", [1, 4, 30, 96])
@pytest.mark.parametrize("concurrency", [None, 4])
def test_the_size_that_works_is_remembered(most, concurrency):
    builder = builder_for(lambda items: len(items) > most, concurrency=concurrency)
    report = builder.run(chunks=4)
    assert report.built == 1000
    assert report.calls < 1.05 * 1000 / most + 20 * (concurrency or 1)


def test_a_limit_that_is_raised_is_noticed():
    limit = [4]
    builder = builder_for(lambda items: len(items) > limit[0])
    builder.run()
    limit[0] = 100
    assert builder.run(full=True).calls < 70
    assert builder.run(full=True, chunks=1).calls == 10


def test_bad_items_and_passing_faults_leave_the_batches_full():
    sizes = []

    def is_refused(items):
        sizes.append(len(items))
        is_passing_fault = len(items) == 100 and sizes.count(100) in (3, 6)
        return is_passing_fault or any(item["k"] == 0 for item in items)

    assert builder_for(is_refused).run(chunks=1).failed == 1
    assert sizes.count(100) == 10
