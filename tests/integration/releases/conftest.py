"""The source has k = 0..5 and a = k + 1, which sum to 21."""

import pytest

from tests.support.shop import docs


@pytest.fixture
def store(request):
    """SQLite, unless the test is parametrized with the name of another fixture."""
    return request.getfixturevalue(getattr(request, "param", "sqlite"))


@pytest.fixture
def source(store):
    source = store("source", key="k")
    source.update(docs())
    return source


@pytest.fixture
def target(store):
    return store("target", key="k")
