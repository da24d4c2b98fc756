"""The code of an earlier release, so that a test can have that release write its data."""

import subprocess

import pytest

from tests.support.servers import ROOT

COMMITS = {"0.1.0": "413ab0d", "0.2.0": "d00649a"}


def unpacked(version, folder, *other_paths):
    """The folder, holding that release's package. Put it on PYTHONPATH to run the release."""
    command = ["git", "archive", COMMITS[version], "prefect_builders", *other_paths]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has {COMMITS[version]}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
