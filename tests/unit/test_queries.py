from datetime import datetime

import pytest
from bson import ObjectId

from prefect_builders import CopyBuilder
from prefect_builders.stores import MemoryStore

ID = ObjectId("65a1" * 6)


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ({"tpye": "fruit"}, "No document has the field 'tpye'. Did you mean 'type'?"),
        ({"$or": [{"shop.twon": "Rome"}]}, "Did you mean 'shop.town'?"),
        ({"owner": {"$in": [str(ID)]}}, f'Write {{"$oid": "{ID}"}}.'),
        ({"sold": {"$gte": "2020-01-01"}}, "'sold' holds dates, not text. Write {\"$date\""),
        ({"k": "1"}, "Leave out the quotes."),
        ({"type": 3}, "Put the value in quotes."),
        ({"type": "nut"}, "matches no document of mem://items."),
        ({"k": 2}, "the builder's own query leaves out"),
        ({"owner": ID}, ""),
    ],
)
def test_why_a_query_matches_nothing(query, hint):
    items, sold = MemoryStore("items", key="k"), datetime(2021, 1, 1)
    fruit = {"k": 1, "type": "fruit", "owner": ID, "sold": sold, "shop": {"town": "Rome"}}
    items.update([fruit, {"k": 2, "type": "root"}])
    builder = CopyBuilder(items, MemoryStore(), query={"type": "fruit"})
    said = " ".join(builder.plan(query=query).notes)
    assert (hint in said, bool(said)) == (True, bool(hint))
