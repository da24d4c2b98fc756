"""A green run is a right run. The source has k = 0..5 and a = k + 1, which sum to 21."""

import pytest

from tests.support.shop import docs
from tests.support.templates import KINDS, MAKERS


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def make(kind):
    return MAKERS[kind]


@pytest.fixture(params=["sqlite", "mongo"])
def store(request):
    """SQLite has a change feed, and a standalone server has none."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def pair(store):
    source, target = store("source", key="k"), store("target", key="k")
    source.update(docs())
    return source, target
