from datetime import datetime

import bson
from hypothesis import given
from hypothesis import strategies as st

from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import (
    digest_of,
    intact_outputs,
    mark_of,
    tag_if_repeated,
    with_common_mark,
    with_digest,
)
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


def test_the_digest_is_part_of_the_stored_format():
    assert marks.content_digest({"_id": 1, "a": 1}) == "b87b570eaa43e7e5"


def test_a_written_document_has_its_digest_wherever_its_mark_is():
    for document in ({"k": 1, "_build": {"tag": "t"}}, {"_build": {"tag": "t"}, "k": 1}):
        stored = from_bson(with_digest(MemoryStore(key="k"), document).data)
        assert stored == {"k": 1, "_build": {"tag": "t", "out": marks.content_digest({"k": 1})}}


def result(content, tag, read="r", **more):
    times = {"_bt": datetime(2024, 1, len(tag)), "_process_time": len(tag) / 2}
    mark = {"tag": tag, "version": tag, "rev": 1, "read": read, **more}
    return with_digest(MemoryStore(key="k"), {"k": 1, **content, **times, "_build": mark}).data


CONTENT = st.dictionaries(st.sampled_from(["a", "b", "x_bt", "x_build"]), VALUES, max_size=2)


@given(CONTENT, CONTENT, st.booleans(), st.sampled_from([{}, {"read": "other"}, {"intent": "x"}]))
def test_a_result_is_repeated_only_with_equal_content_and_input(old, other, is_edited, changes):
    stored = {"_id": bson.ObjectId(), **from_bson(result(old, "earlier", **changes))}
    if is_edited:
        stored = {name: other.get(name, value) for name, value in stored.items()}
    content = {name: stored[name] for name in old}
    is_repeated = to_bson(content) == to_bson(old) and not changes
    expected = "earlier" if is_repeated else ""
    assert tag_if_repeated(to_bson(stored), result(old, "new")) == expected


@given(st.lists(CONTENT, max_size=3), st.text(max_size=3))
def test_a_common_mark_gives_the_same_bytes_as_one_for_each(contents, name):
    store = MemoryStore(key="_id")
    mark = {"tag": "t", "source": 1, "of": len(contents)}
    documents = [{**content, "_id": f"{name}{at}"} for at, content in enumerate(contents)]
    one_by_one = [with_digest(store, each | {"_build": dict(mark)}) for each in documents]
    assert with_common_mark(store, documents, mark) == one_by_one


@given(
    CONTENT,
    CONTENT,
    st.sampled_from([{}, {"of": 3}]),
    st.sampled_from([{}, {"_id": "text"}, {"_id": bson.ObjectId("0" * 24)}]),
    st.sampled_from([{}, {"_bt": datetime(2024, 1, 1), "_process_time": 0.5}]),
)
def test_a_document_is_intact_only_with_its_tag_and_its_content(content, edits, of, id, times):
    document = {**id, "k": 1, **content, **times, "_build": {"tag": "ours", **of}}
    data = with_digest(MemoryStore(key="k"), document).data
    assert intact_outputs("ours")(data) == of.get("of", 1)
    assert intact_outputs("our")(data) == 0
    edited = to_bson(from_bson(data) | edits)
    assert bool(intact_outputs("ours")(edited)) == (edited == data)
