from datetime import datetime

import bson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_builders import CopyBuilder
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import digest_of, mark_of, usual_row, with_digest
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.encoding import from_bson, to_bson

NAMES = st.sampled_from(["a", "b", "_id", "_bt", "_process_time", "_build", "x_bt", "x_build"])
PLAIN = st.sampled_from(
    [1, 2**40, 0.5, "text", None, datetime(2024, 1, 1), bson.ObjectId("0" * 24)]
)
VALUES = st.recursive(PLAIN, lambda inner: st.dictionaries(NAMES, inner, max_size=2), max_leaves=3)


@given(st.dictionaries(NAMES, VALUES))
def test_the_bytes_give_the_same_digest_and_mark_as_the_document(document):
    data, mark = to_bson(document), document.get("_build")
    assert digest_of(data) == digest_of(data, document) == marks.content_digest(from_bson(data))
    assert mark_of(data) == (mark if isinstance(mark, dict) else {})


@given(
    st.dictionaries(st.sampled_from(["k", "a", "$a", "_id", "_bt", "_build", ""]), VALUES),
    st.dictionaries(st.sampled_from(["k", "a"]), VALUES, min_size=1),
    PLAIN | st.just(0.5),
)
def test_the_short_way_to_a_row_gives_the_same_or_nothing(first, more, seconds):
    store, key = MemoryStore(key="k"), more.get("k", 1)
    document = first | more | {"_bt": datetime(2024, 1, 1), "_process_time": seconds}
    if row := usual_row(store, key, document, {"tag": "t"}):
        assert row == with_digest(store, document | {"_build": {"tag": "t"}})


def test_the_short_way_takes_what_a_template_makes_unless_a_check_would_fail():
    store = MemoryStore(key="k")
    made = CopyBuilder(MemoryStore(key="k"), store).process_item({"k": 1, "_bt": 0, "a": [1]})
    assert usual_row(store, 1, made, {}).data == with_digest(store, made | {"_build": {}}).data
    for other in ({"k": True}, {"k": 2}, {"a": {1, 2}}):
        assert usual_row(store, 1, made | other, {}) is None
    assert usual_row(store, 1, {"$a": 1} | made, {}) is None
    with pytest.raises(InvalidDocument, match="limit is 16 MB"):
        usual_row(store, 1, made | {"a": "x" * 2**24}, {})


def test_the_digest_is_part_of_the_stored_format():
    assert marks.content_digest({"_id": 1, "a": 1}) == "b87b570eaa43e7e5"


def test_a_written_document_has_its_digest_wherever_its_mark_is():
    for document in ({"k": 1, "_build": {"tag": "t"}}, {"_build": {"tag": "t"}, "k": 1}):
        stored = from_bson(with_digest(MemoryStore(key="k"), document).data)
        assert stored == {"k": 1, "_build": {"tag": "t", "out": marks.content_digest({"k": 1})}}
