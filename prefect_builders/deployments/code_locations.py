"""How the code reaches a worker: from a folder, a git repository or its own installation."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefect.deployments.steps.core import run_step
from prefect.utilities.asyncutils import run_coro_as_sync

from prefect_builders.deployments.prefect_private import quiet_internals
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import split_name

_STEPS = "prefect.deployments.steps"
_GIT_URL = re.compile(r"\w[\w+]*://|[\w.-]+@[\w.-]+:")
_LOGIN_IN_URL = re.compile(r"https?://[^/]*@|\w[\w+]*://[^/@]*:[^/]*@")


@dataclass(frozen=True)
class Folder:
    """A folder that the worker can see. "." is the one that it was started in."""

    path: str

    @property
    def pull_step(self) -> dict[str, Any]:
        """The step by which Prefect's worker gets to the code."""
        return {f"{_STEPS}.set_working_directory": {"directory": _literal(self.path)}}

    @contextmanager
    def visit(self, file: str) -> Iterator[Path | None]:
        """Work in the folder, as a run will. Yield None, since the folder is not temporary."""
        with chdir(self.path):
            yield None


@dataclass(frozen=True)
class Repository:
    """A git repository, which is cloned afresh for each run."""

    url: str
    branch: str | None
    credentials: str | None

    @property
    def pull_step(self) -> dict[str, Any]:
        """The step by which Prefect's worker gets to the code."""
        inputs = {"repository": _literal(self.url), "branch": self.branch and _literal(self.branch)}
        if self.credentials:
            argument = "access_token" if self.credentials.startswith("secret/") else "credentials"
            block = self.credentials.replace("/", ".")
            inputs[argument] = "{{ prefect.blocks." + block + " }}"
        return {f"{_STEPS}.git_clone": inputs}

    @contextmanager
    def visit(self, file: str) -> Iterator[Path | None]:
        """Work in a temporary clone, as a run will, and yield the clone's folder."""
        location = os.path.normpath(split_name(file).location)
        if Path(location).is_absolute() or location.startswith(("..", "~")):
            raise ConfigurationError(f"give {location} as a path inside the repository.")
        with TemporaryDirectory() as scratch, chdir(scratch):
            try:
                with quiet_internals():
                    output: Any = run_coro_as_sync(run_step(self.pull_step))
            except Exception as error:  # noqa: BLE001 - git, the network or a missing block
                raise ConfigurationError(f"cannot clone {self.url}: {error}") from None
            clone = Path(output["directory"]).resolve()
            with chdir(clone), _imports_undone(clone):
                yield clone


CodeLocation = Folder | Repository


def location_of(location: str, branch: str | None, credentials: str | None) -> CodeLocation:
    """Return the folder or the repository that a deployment's `source` names."""
    if not _GIT_URL.match(location):
        if branch or credentials:
            raise ConfigurationError("a branch or git credentials need a git URL as the source.")
        folder = Path(location).expanduser()
        if not folder.is_dir():
            raise ConfigurationError(f"the source {location} is neither a folder nor a git URL.")
        return Folder(str(folder.resolve()))
    # Neither error shows the value, which may be a token.
    if _LOGIN_IN_URL.match(location):
        raise ConfigurationError(
            "Prefect would show the login in that git URL to everyone. "
            "Save the token in a block, and give secret/NAME as the git credentials."
        )
    if credentials and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", credentials):
        raise ConfigurationError("git credentials are a block's type and name, as in secret/NAME.")
    return Repository(location, branch, credentials)


def where_is(file: str, pull_steps: Sequence[Mapping[str, Any]]) -> str:
    """Describe the file that a deployment runs. One file has one description, on any branch."""
    location = split_name(file).location
    inputs: dict[str, Any] = {}
    for step in pull_steps:
        for step_inputs in step.values():
            inputs.update(step_inputs)
    if repository := inputs.get("repository"):
        url = repository.rstrip("/").removesuffix(".git")
        return f"{os.path.normpath(location)} in {url}"
    return os.path.normpath(Path(inputs.get("directory", "."), location))


def is_installed(file: str) -> bool:
    """Say whether FILE names a module that is not in the working folder."""
    location = split_name(file).location
    top = location.partition(".")[0]
    is_module = all(part.isidentifier() for part in location.split("."))
    return is_module and not any(Path(name).exists() for name in (location, top, f"{top}.py"))


def _literal(text: str) -> str:
    """Return the text for a pull step. Refuse text that Prefect would render as a template."""
    if "{{" in text:
        raise ConfigurationError(f"Prefect would take the braces in {text} for a template.")
    return text


@contextmanager
def _imports_undone(folder: Path) -> Iterator[None]:
    """Forget the code from a folder that is about to be removed."""
    original_path = sys.path.copy()
    modules_before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - modules_before:
            file = getattr(sys.modules[name], "__file__", None)
            if file and Path(file).is_relative_to(folder):
                del sys.modules[name]
        sys.path[:] = original_path
