"""The package, installed in a new environment outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.command import command
from tests.support.servers import BIN, ROOT


def uv(*arguments):
    subprocess.run([BIN / "uv", "-q", *arguments], check=True)


@pytest.mark.usefixtures("prefect")
def test_from_the_wheel_and_from_a_git_url(tmp_path):
    repository, environment = tmp_path / "repository", tmp_path / "environment"
    shutil.copytree(ROOT / "prefect_builders", repository / "prefect_builders")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.test"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *arguments], check=True)
    uv("build", "--wheel", "--out-dir", tmp_path, repository)
    uv("venv", "--python", sys.executable, environment)
    (wheel,) = tmp_path.glob("*.whl")
    for number, origin in enumerate([wheel, f"git+{repository.as_uri()}"]):
        uv(
            "pip",
            "install",
            "--python",
            environment,
            "--reinstall-package=prefect-builders",
            origin,
        )
        (folder := tmp_path / f"work{number}").mkdir()
        shutil.copy(ROOT / "examples" / "resupply.py", folder)
        program = environment / "bin" / "prefect-builders"
        done = command("run", "resupply.py", cwd=folder, program=program)
        assert (done.returncode, done.stdout[:17]) == (0, "Resupply: 2 built")
    assert list(environment.glob("lib/*/site-packages/prefect_builders/py.typed"))
