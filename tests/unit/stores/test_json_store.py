import gzip
import json
import math
import uuid
from datetime import datetime

import bson
import orjson
import pytest
from bson import json_util
from monty.json import MontyEncoder

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores import JSONStore
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.local import json_files

DOCS = [
    {
        "_id": bson.ObjectId(b"%12d" % k),
        "k": k,
        "name": "é\u2028",
        "last_updated": datetime(2024, 1, k),
    }
    for k in (1, 2)
]
LINES = [json_util.dumps(doc, ensure_ascii=False) for doc in DOCS]
FORMS = {
    "array": json_util.dumps(DOCS, indent=2),
    "lines": "\n".join(LINES),
    "windows": "\ufeff\r\n" + "\r\n\r\n".join(LINES) + "\r\n",
    "pretty export": "\n".join(json_util.dumps(doc, indent=2) for doc in DOCS),
    "canonical": json_util.dumps(DOCS, json_options=json_util.CANONICAL_JSON_OPTIONS),
    "monty": json.dumps(DOCS, cls=MontyEncoder),
    "text times": json_util.dumps([doc | {"last_updated": f"2024-1-{doc['k']}"} for doc in DOCS]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "docs.json"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, form):
    (tmp_path / "a.json").write_bytes(FORMS[form].encode())
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(FORMS[form].encode()))
    for name in ("a.json", "a.json.gz"):
        assert list(JSONStore(tmp_path / name, key="k").query()) == DOCS


def test_several_files_of_one_object(tmp_path):
    paths = [tmp_path / "a.json", tmp_path / "b.json"]
    for path, line in zip(paths, LINES, strict=True):
        path.write_text(line, encoding="utf-16")
    assert list(JSONStore(paths, key="k", encoding="utf-16").query()) == DOCS
    with pytest.raises(StoreConfigurationError, match=r"not utf-8 text.*encoding="):
        JSONStore(paths, key="k").connect()
    with pytest.raises(StoreConfigurationError, match="exactly one file"):
        JSONStore(paths, read_only=False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"k": 1}\n{"k": }', "line 2, column 7"),
        ('[{"k": 1},\n]', "line 2.*no comma before"),
        ('# Export\n{"k": 1}', "line 1.*no comments"),
        ('```json\n{"k": 1}', "line 1.*found '```json'"),
        ('[{"k": 1}\n', "line 2.*Expecting ','"),
        ('[{"k": 1}]\n[]', "line 2.*Extra data"),
        ('[{"k": 1},\n3]', "line 2.*must be a JSON object"),
        ('{"k": 1}\n\n{"k": 1.0}', "line 3: k 1.0 is repeated from .*line 1"),
        ('{"k": 1, "k": 2}', "line 1.*'k' appears twice"),
        ('{"id": 1}', "line 1.*no key field 'k'"),
        ('{"k": {"$oid": "x"}}', "line 1.*not valid Extended JSON"),
        ('{"k": 99999999999999999999}', "line 1.*more than 64 bits"),
        pytest.param('{"k": ' * 10**5, "line 1.*nested more than 180", id="deep"),
    ],
)
def test_a_broken_file_gets_its_name_and_line(path, text, problem):
    path.write_text(text)
    with pytest.raises(StoreConfigurationError, match=f"docs.json, {problem}"):
        JSONStore(path, key="k").connect()


def test_missing_damaged_and_oversized_files(tmp_path, monkeypatch):
    path = tmp_path / "a.json.gz"
    with pytest.raises(StoreConfigurationError, match="No such file"):
        JSONStore(path).count()
    path.write_bytes(gzip.compress(b" " * 1000)[:-4])
    with pytest.raises(StoreConfigurationError, match="cannot read"):
        JSONStore(path).count()
    monkeypatch.setattr(json_files, "MAX_FILE_BYTES", 100)
    with pytest.raises(StoreConfigurationError, match="the limit for one file"):
        JSONStore(path).count()


def test_an_empty_file_is_no_documents_only_as_json_lines(tmp_path):
    for name in ("a.json", "a.jsonl"):
        (tmp_path / name).touch()
    assert JSONStore(tmp_path / "a.jsonl").count() == 0
    with pytest.raises(StoreConfigurationError, match="is empty"):
        JSONStore(tmp_path / "a.json").count()


def test_a_read_only_store_refuses_writes(path):
    path.write_text("[]")
    with pytest.raises(StoreConfigurationError, match="read_only=False"):
        JSONStore(path, key="k").update({"k": 1})


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.json", '[{"k": 1}]', '[\n{"k":1},\n{"k":2}\n]\n'),
        ("a.json", '{"k": 1}\n', '{"k":1}\n{"k":2}\n'),
        ("a.jsonl", "", '{"k":2}\n'),
        ("a.json", "", '[\n{"k":2}\n]\n'),
    ],
)
def test_a_file_keeps_its_format_and_mode(tmp_path, name, before, after):
    path = tmp_path / name
    path.write_text(before)
    path.chmod(0o600)
    JSONStore(path, read_only=False, key="k").update({"k": 2})
    assert (path.read_text(), path.stat().st_mode & 0o777) == (after, 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_serialization_arguments(tmp_path):
    path = tmp_path / "a.json.gz"
    JSONStore(path, False, orjson.OPT_SORT_KEYS, str, key="k").update({"k": 1, "a": 1j})
    assert b'{"a":"1j","k":1}' in gzip.decompress(path.read_bytes())


def test_a_writable_store_reads_back_repeated_keys_and_warns(path, caplog):
    JSONStore(path, False, key="k").update([{"k": 1, "n": 1}, {"k": 1, "n": 2}], key=["k", "n"])
    assert JSONStore(path, False, key="k").count() == 2
    assert "k 1 is repeated" in caplog.text


def test_changes_by_others_are_seen_and_kept(path):
    store, other = JSONStore(path, False, key="k"), JSONStore(path, False, key="k")
    store.update({"k": 1})
    other.update({"k": 2})
    store.update({"k": 3})
    other.close()
    assert other.distinct("k") == [1, 2, 3]

    def write_in_turns():
        with store.deferred():
            store.update({"k": 4})
            other.update({"k": 5})

    with pytest.raises(StoreConfigurationError, match="changed by something else"):
        write_in_turns()
    assert store.distinct("k") == [1, 2, 3, 5]


def test_deferred_saves_on_exit(path):
    store = JSONStore(path, False, key="k")
    with store.deferred():
        store.update({"k": 1})
        assert store.count() == 1
        assert not path.exists()
    assert json.loads(path.read_text()) == [{"k": 1}]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (
            '{"$binary": "AAAAAAAAAAAAAAAAAAAAAQ==", "$type": "03"}',
            bson.Binary(bytes(15) + b"\1", 3),
        ),
        (
            '{"$binary": {"base64": "AAAAAAAAAAAAAAAAAAAAAA==", "subType": "03"}}',
            bson.Binary(bytes(16), 3),
        ),
        ('{"$binary": "AAAAAAAAAAAAAAAAAAAAAQ==", "$type": "04"}', uuid.UUID(int=1)),
        ('{"$binary": "AA==", "$type": "ffffff80"}', bson.Binary(b"\0", 128)),
        ('{"$regex": "^a", "$options": "i"}', bson.Regex("^a", "i")),
        ('{"$regularExpression": {"pattern": "^a", "options": "i"}}', bson.Regex("^a", "i")),
        ('{"$date": 1000}', datetime(1970, 1, 1, 0, 0, 1)),
        ('{"$date": 18446744073709550616}', datetime(1969, 12, 31, 23, 59, 59)),
        ('{"$date": {"$numberLong": "-1000"}}', datetime(1969, 12, 31, 23, 59, 59)),
        ('{"$date": "2014-01-01T01:00:00.000+0100"}', datetime(2014, 1, 1)),
        (
            '[+Infinity, -Infinity, NaN, "\\" +Infinity"]',
            [math.inf, -math.inf, math.nan, '" +Infinity'],
        ),
        ('{"$numberDouble": "-0.0"}', -0.0),
        ('{"$numberLong": "1"}', bson.Int64(1)),
        ('{"$numberDecimal": "1.10"}', bson.Decimal128("1.10")),
        ('{"$timestamp": {"t": 1, "i": 2}}', bson.Timestamp(1, 2)),
        ('{"$ref": "users", "$id": {"$numberLong": "1"}}', bson.DBRef("users", bson.Int64(1))),
        ('[{"$minKey": 1}, {"$undefined": true}]', [bson.MinKey(), None]),
    ],
)
def test_what_any_mongoexport_wrote_is_read_and_kept(tmp_path, written, value):
    path = tmp_path / "export.jsonl"
    path.write_text(f'{{"k": 1, "v": {written}}}\n')
    for _ in range(2):
        with JSONStore(path, read_only=False, key="k") as store:
            assert to_bson(store.query_one({"k": 1})) == to_bson({"k": 1, "v": value})
            store.update({"k": 2})


def test_a_writable_store_creates_its_file_when_it_connects(tmp_path):
    JSONStore(tmp_path / "new.json", read_only=False).connect()
    assert json.loads((tmp_path / "new.json").read_text()) == []


DUMPED = [
    DOCS[0] | {"n": bson.Int64(1), "price": bson.Decimal128("1.10"), "raw": b"\xff\0"},
    DOCS[1] | {"id": uuid.UUID(int=7), "old_id": bson.Binary(bytes(16), 3), "in": {"a": [None]}},
]
DUMP = b"".join(map(to_bson, DUMPED))


@pytest.mark.parametrize(
    ("name", "content"), [("items.bson", DUMP), ("items.bson.gz", gzip.compress(DUMP))], ids=len
)
def test_a_mongodump_file_is_read_with_its_types(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    store = JSONStore(tmp_path / name, key="k")
    assert b"".join(map(to_bson, store.query(sort={"k": 1}))) == DUMP


def test_the_dump_of_an_empty_collection_has_no_documents(tmp_path):
    (tmp_path / "items.bson").touch()
    assert JSONStore(tmp_path / "items.bson").count() == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DUMP[:-5], "items.bson, document 2: this is not valid BSON"),
        (DUMP + b"\x01", "items.bson, document 3: this is not valid BSON"),
        (b'{"k": 1}', "items.bson, document 1: this is not valid BSON"),
        (b"\x6d\xe2\x99\x81" + DUMP, "without --archive"),
        (DUMP + DUMP, "document 3: k 1 is repeated from .*items.bson, document 1"),
    ],
    ids=["cut short", "a stray byte", "JSON", "an archive", "a repeated key"],
)
def test_a_broken_dump_says_where(tmp_path, content, message):
    (tmp_path / "items.bson").write_bytes(content)
    with pytest.raises(StoreConfigurationError, match=message):
        JSONStore(tmp_path / "items.bson", key="k").connect()


def test_a_dump_is_never_written(tmp_path):
    with pytest.raises(StoreConfigurationError, match="can only be read"):
        JSONStore(tmp_path / "items.bson", read_only=False)
