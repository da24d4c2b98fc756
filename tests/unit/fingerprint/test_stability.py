"""The fingerprint is the same wherever, and by whichever Python, the same code is run."""

import os
import re
import subprocess
import sys
from dataclasses import asdict
from datetime import datetime
from uuid import UUID

import bson
import pytest

from prefect_builders.incremental.fingerprint import Fingerprint, digest, fingerprint
from tests.support import versioned
from tests.support.project import FILES, edited, fingerprint_in, importable, write

PINNED = "6a817bf04314"
"""On Python 3.11 to 3.15. `python -m tests.support.project FOLDER` prints it."""

RELEASED = {
    "function": "b13bb57bb1b0",
    "cache": "e0fcf6b4283e",
    "untracked": "b13bb57bb1b0",
    "lookup": "9f1ca906d9ec",
    "settings": "6f6edfd63cc4",
    "model": "ea74c76573cf",
    "namespace": "eb9d4c647138",
    "array": "20e5ce362a79",
    "column": "8b2f11d1937a",
    "group": "2cc53bceb0a5",
}
"""What `python -m tests.support.versioned` prints with the package as it was released."""

SCRIPT = """
from acme.helpers import clean
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore

job = MapBuilder.from_function(lambda doc: clean(doc), MemoryStore(), MemoryStore())
"""


def installed(files, version="1.0", **notes):
    """The files as pip leaves them."""
    record = "".join(f"{name},,\n" for name in files if name.startswith("acme/"))
    notes |= {"METADATA": f"Name: acme\nVersion: {version}\n", "RECORD": record}
    return files | {f"acme-{version}.dist-info/{name}": text for name, text in notes.items()}


def test_it_is_pinned_for_every_process_and_python(tmp_path):
    assert fingerprint_in(tmp_path / "here").digest == PINNED
    command = [sys.executable, "-m", "tests.support.project", tmp_path / "there"]
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, env=env, text=True).strip() == PINNED


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Orders", "e8375e077fdf"),
        ({"t": datetime(2020, 1, 2), "a": {"$in": [1, 2.5, None, True]}}, "7b4c0c8fda25"),
        (re.compile("^a", re.IGNORECASE), "b7e785840f53"),
        (UUID(int=5), "6e54300edc40"),
        (b"x", "cf29ce312bda"),
        (bson.Int64(3), "8fa9e256b066"),
        (bson.ObjectId("0" * 24), "58265e10e95b"),
    ],
)
def test_digests_of_plain_data_are_pinned(value, expected):
    assert digest(value) == expected


def test_it_can_be_stored(tmp_path):
    taken = fingerprint_in(tmp_path)
    assert Fingerprint(**bson.decode(bson.encode(asdict(taken)))) == taken


def test_the_builders_own_package_is_followed_wherever_it_came_from(tmp_path):
    taken = fingerprint_in(tmp_path / "site-packages", installed(FILES))
    assert taken.digest == PINNED


def test_a_module_of_an_installed_package_may_be_run_as_a_script(tmp_path):
    show = "from prefect_builders.incremental.fingerprint import *\nprint(fingerprint(job, {}))"
    write(tmp_path, installed(FILES | {"acme/script.py": SCRIPT + show}))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    shown = subprocess.check_output([sys.executable, "-m", "acme.script"], env=env, text=True)
    assert "function acme.helpers.clean" in shown


def test_a_package_that_the_user_installed_is_followed_like_a_loose_one(tmp_path):
    files = FILES | {"script.py": SCRIPT}
    own = installed(files, **{"direct_url.json": '{"url": "file:///acme", "dir_info": {}}'})
    loose = fingerprint_in(tmp_path / "loose", files, "script")
    assert fingerprint_in(tmp_path / "site-packages", own, "script") == loose
    assert "function acme.helpers.clean" in loose.parts


def test_a_library_counts_by_its_version_and_not_by_its_code(tmp_path_factory):
    def of(version, rate):
        files = edited(FILES, "RATE = 2", f"RATE = {rate}") | {"script.py": SCRIPT}
        return fingerprint_in(tmp_path_factory.mktemp("site"), installed(files, version), "script")

    assert of("1.0", 2) == of("1.0", 3) != of("2.0", 2)


def test_a_builder_with_a_version_has_the_fingerprint_that_release_0_2_gave_it():
    assert versioned.digests() == RELEASED


def test_a_file_edited_after_loading_does_not_lend_its_fingerprint_to_the_old_code(tmp_path):
    later = edited(FILES, "value * RATE", "value + RATE")
    write(tmp_path / "running", FILES)
    with importable(tmp_path / "running"):
        from acme.job import job

        write(tmp_path / "running", later)
        running = fingerprint(job, {}).digest
        write(tmp_path / "running", edited(later, "n + 100", "n + 101"))
        assert fingerprint(job, {}).digest == running
    assert running != fingerprint_in(tmp_path / "restarted", later).digest
