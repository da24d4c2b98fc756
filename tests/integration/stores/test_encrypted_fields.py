"""Sources with client-side field level encryption, by a real libmongocrypt and a local key."""

import io
import os
import threading
from types import SimpleNamespace

import pytest
from bson import Binary
from bson.codec_options import CodecOptions
from maggma import stores as maggma
from pymongo.encryption import Algorithm, ClientEncryption
from pymongo.encryption_options import AutoEncryptionOpts

from prefect_builders import (
    Builder,
    ConfigurationError,
    CopyBuilder,
    GroupBuilder,
    Lookup,
    MapBuilder,
    limits,
)
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MongoStore
from prefect_builders.stores.documents import decrypted, disk_sort

SECRET = "123-45-678"


@pytest.fixture(autouse=True)
def forget_decrypting(monkeypatch):
    """Other tests share this process, and read their errors' messages."""
    monkeypatch.setattr(decrypted, "_has_connected", threading.Event())


@pytest.fixture
def on(request):
    return request.getfixturevalue(getattr(request, "param", "mongo"))


@pytest.fixture
def clinic(on):
    """Four patients whose `ssn` and `address` are encrypted, and ways to read and write them."""
    stored = on("patients", key="k")
    database = on("keys")._collection.database  # on a client that no run closes
    providers, vault = {"local": {"key": os.urandom(96)}}, f"{database.name}.keys"
    options = {
        "auto_encryption_opts": AutoEncryptionOpts(providers, vault, bypass_auto_encryption=True)
    }
    with ClientEncryption(providers, vault, database.client, CodecOptions()) as encryption:
        key = encryption.create_data_key("local")

        def encrypt(value):
            return encryption.encrypt(value, Algorithm.AEAD_AES_256_CBC_HMAC_SHA_512_Random, key)

        for k in range(4):
            hidden = {"ssn": encrypt(f"{SECRET}{k}"), "address": encrypt({"city": SECRET})}
            stored.update({"k": k, "ward": k % 2, "last_updated": 1, **hidden})

        def decrypting(name="patients", key="k", **more):
            return on(name, key=key, mongoclient_kwargs=options, **more)

        yield SimpleNamespace(
            stored=stored,
            decrypting=decrypting,
            encrypt=encrypt,
            database=database,
            options=options,
        )


def holding_the_secret(database):
    return [
        name
        for name in database.list_collection_names()
        if any(SECRET.encode() in batch for batch in database[name].find_raw_batches())
    ]


def last_digit(patient):
    return {"digit": patient["ssn"][-1]}


@pytest.mark.parametrize("on", ["mongo", "replicated"], indirect=True)
def test_workers_get_decrypted_fields_and_a_rerun_builds_what_changed(on, clinic):
    builder = MapBuilder.from_function(
        lambda patient: {"digit": patient["ssn"][-1]}, clinic.decrypting(), on("digits", key="k")
    )
    assert run_locally(builder, Options(workers=1)).built == 4
    clinic.stored.update({"k": 1, "ssn": clinic.encrypt(f"{SECRET}9"), "last_updated": 2})
    assert builder.run().built == 1
    assert builder.target.distinct("digit") == ["0", "2", "3", "9"]
    assert builder.run().built == 0
    assert verify(builder).differing == 0
    assert holding_the_secret(clinic.database) == []


def test_a_removed_orphan_keeps_its_ciphertext(on, clinic):
    encrypt = clinic.encrypt
    builder = MapBuilder.from_function(
        lambda patient: {"ssn": encrypt(patient["ssn"])},
        clinic.decrypting(),
        on("copy", key="k"),
        version="1",
    )
    builder.run()
    clinic.stored.remove_docs({"k": 3})
    builder.run()
    assert isinstance(clinic.database["copy._removed"].find_one()["ssn"], Binary)
    assert clinic.decrypting("copy._removed").query_one()["ssn"] == f"{SECRET}3"
    assert holding_the_secret(clinic.database) == []


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_failure_keeps_its_type_and_line_but_not_its_message(on, clinic, caplog, in_workers):
    def as_number(patient):
        return {"n": int(patient["ssn"]) if patient["k"] else {patient["ssn"]: object()}}

    builder = MapBuilder.from_function(as_number, clinic.decrypting(), on("numbers", key="k"))
    report = run_locally(builder, Options(workers=1, retries=0)) if in_workers else builder.run()
    failures = list(builder.failures())
    assert len(failures) == 4
    assert failures[1].error.startswith("ValueError: its message is withheld")
    assert 'int(patient["ssn"])' in failures[1].traceback
    assert SECRET not in f"{report}{failures}{caplog.text}"
    assert holding_the_secret(clinic.database) == []


class Count(GroupBuilder):
    def unary_function(self, items):
        return {"n": len(items)}


def joined(patient, found):
    return {}


def test_what_would_store_an_encrypted_value_is_refused_before_any_write(on, clinic):
    source, plain, target = clinic.decrypting(), clinic.stored, on("target", key="k")

    def reads_by_itself(patient):
        return {"digit": source.query_one({"k": patient["k"]})["ssn"][-1]}

    def looking_up(items, lookup):
        return MapBuilder.from_function(joined, items, target, lookups={"found": lookup})

    for builder, problem in [
        (CopyBuilder(clinic.decrypting(key="ssn"), target), "'ssn' is encrypted"),
        (CopyBuilder(clinic.decrypting(last_updated_field="ssn"), target), "'ssn' is encrypted"),
        (Count(source, target, ["ward", "ssn"]), "'ssn' is encrypted"),
        (Count(source, target, ["address.city"]), "'address.city' is encrypted"),
        (looking_up(source, Lookup(plain, on="ssn", to="k")), "'ssn' is encrypted"),
        (looking_up(plain, Lookup(source, on="k", to="ssn")), "'ssn' is encrypted"),
        (MapBuilder.from_function(last_digit, source, target, cache_on=["ssn"]), "its cache"),
        (MapBuilder.from_function(reads_by_itself, plain, target, cache_on=["k"]), "its cache"),
        (MapReduceBuilder(source, target, [last_digit], sum), "pairs"),
        (CopyBuilder(plain, clinic.decrypting("target")), "its target .* decrypts"),
    ]:
        with pytest.raises(ConfigurationError, match=problem):
            builder.run()
    assert sorted(clinic.database.list_collection_names()) == ["keys", "patients"]
    assert Count(source, target, ["ward"]).run().built == 2


def test_a_users_client_and_maggmas_store_are_known_to_decrypt(mongod, on, clinic):
    place = (clinic.database.name, "patients", mongod.host, mongod.port)
    with mongod.client(**clinic.options) as client:
        for source in (
            MongoStore.from_collection(client[clinic.database.name].patients, key="ssn"),
            maggma.MongoStore(*place, key="ssn", mongoclient_kwargs=clinic.options),
        ):
            with pytest.raises(ConfigurationError, match="'ssn' is encrypted"):
                CopyBuilder(source, on("target", key="k")).run()


def test_results_that_update_targets_would_encrypt_go_to_no_temporary_file(on, clinic):
    class EncryptsLate(CopyBuilder):
        def update_targets(self, items):
            raise AssertionError("verify never calls this")

    with pytest.raises(ConfigurationError, match="temporary file"):
        verify(EncryptsLate(clinic.decrypting(), on("target", key="k")))


class ByNumber(Builder):
    def prechunk(self, number_splits):
        return [{"ssn": ssn} for ssn in self.sources[0].distinct("ssn")]

    def get_items(self):
        return self.sources[0].query()

    def update_targets(self, items):
        self.targets[0].update([{"k": item["k"]} for item in items])


def test_the_chunks_of_a_hand_written_builder_are_not_saved(on, clinic):
    builder = ByNumber([clinic.decrypting()], [on("target", key="k")])
    assert "encrypted fields" in plan_of(builder, Options()).mode_reason
    assert run_locally(builder, Options(workers=1)).built == 4
    assert holding_the_secret(clinic.database) == []


def test_what_is_sorted_on_disk_is_encrypted_there(clinic, monkeypatch):
    written = []

    def write_block(block, file, write=disk_sort.write_block):
        write(block, copy := io.BytesIO())
        written.append(copy.getvalue())
        file.write(copy.getvalue())

    monkeypatch.setattr(disk_sort, "write_block", write_block)
    monkeypatch.setattr(limits, "SORT_RUN_ROWS", 2)
    groups = clinic.decrypting().groupby("ward")
    assert [[doc["ssn"][-1] for doc in docs] for _, docs in groups] == [["0", "2"], ["1", "3"]]
    assert written
    assert SECRET.encode() not in b"".join(written)
