"""The parts of a fingerprint that lie outside the process: libraries, files and the environment.

The run's process digests them with `Surroundings.of`. A worker digests them again in `prove`, and
stops the run if it finds anything else, as after an upgrade of a library during the run.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from prefect_builders.engine.module_state.proof import refuse_differences
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import settings_models
from prefect_builders.incremental.fingerprint.declarations import tracked_entries, tracked_in
from prefect_builders.incremental.fingerprint.definitions import of_file
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.walk import Walk


@dataclass
class Surroundings:
    """The libraries, files and settings that a worker must check, with the run's digests of them.

    Attributes
    ----------
    builder : str
        The builder's name, for error messages.
    tracked : list
        The entries of the builder's `track`: files, folders, libraries and modules.
    unloadable : list of str
        The user's modules that only workers can import.
    variables : list of str
        The names of the environment variables that are in the fingerprint.
    settings : list
        Pairs of a pydantic-settings class and the name of one of its fields in the fingerprint.
    expected : dict
        What the run's process found, under labels such as "version of numpy".
    modules_at_last_proof : int
        The size of the worker's `sys.modules` at the last check. It shows when more is imported.
    """

    builder: str
    tracked: list[Any]
    libraries: list[str] = field(default_factory=list)
    unloadable: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    settings: list[tuple[Any, str]] = field(default_factory=list)
    expected: dict[str, str] = field(default_factory=dict)
    modules_at_last_proof: int = 0

    @classmethod
    def of(cls, walk: Walk) -> Self:
        """Digest, in the run's process, the surroundings that a fingerprint's walk has reached."""
        found = cls(walk.name, tracked_entries(walk.builder))
        if not walk.has_version:
            slots = [slot for slot, _, _ in walk.counted.values()]
            named = [slot.value for slot in slots if settings_models.is_settings_model(slot.value)]
            found.libraries = sorted(library.name for library in walk.libraries)
            found.unloadable = sorted(walk.unloadable)
            found.variables = [slot.name for slot in slots if slot.holder is os.environ]
            fields = [slot for slot in slots if slot.fetch and slot.name != "__subclasses__"]
            found.settings = [(slot.holder, slot.name) for slot in fields if slot.holder in named]
        found.expected = found._code() | found._data()
        return found

    def prove(self) -> None:
        """Raise `OtherFingerprint` if this worker's surroundings differ from the run's.

        Otherwise remember this object, so that `prove_late_imports` can repeat part of the check.
        """
        global _proved  # a worker process serves one builder
        self.modules_at_last_proof = len(sys.modules)
        self._compare(self._code() | self._data())
        _proved = self

    def prove_code(self) -> None:
        """Check the libraries and modules again, if the worker has imported more since a check."""
        modules = len(sys.modules)
        if modules != self.modules_at_last_proof:
            self._compare(self._code())
            self.modules_at_last_proof = modules

    def _compare(self, found: dict[str, str]) -> None:
        labels = [label for label, digest in found.items() if digest != self.expected.get(label)]
        refuse_differences(self.builder, labels)

    def _code(self) -> dict[str, str]:
        """Return the versions of the libraries and the digests of the modules now on disk."""
        found = {f"version of {name}": _version_of(name) for name in self.libraries}
        for name in self.unloadable:
            spec = importlib.util.find_spec(name)
            found[f"module {name}"] = of_file(spec.origin or "") if spec else ""
        return found | _tracked([each for each in self.tracked if not os.path.exists(each)])  # noqa: PTH110

    def _data(self) -> dict[str, str]:
        """Digest the tracked files, the environment variables and the settings, as they are now."""
        found = _tracked([each for each in self.tracked if os.path.exists(each)])  # noqa: PTH110
        for name in self.variables:
            found[f"environment variable {name}"] = hashed(os.environ.get(name))
        for model, name in self.settings:
            label = f"setting {model.__name__}.{name}"
            found[label] = hashed(settings_models.given_to(model, name))
        return found


_proved: Surroundings | None = None


def prove_late_imports() -> None:
    """Raise if the worker has imported more modules, and the code on disk is no longer the run's.

    A worker calls this before each write. For example, the user's function may import a library on
    its first call, and that library may have been upgraded since the worker started.
    """
    if _proved:
        _proved.prove_code()


def _version_of(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _tracked(entries: list[Any]) -> dict[str, str]:
    """Return a digest of each entry of `track` that this machine has.

    A missing entry is skipped, and is no difference. A worker may not need a tracked file, because
    the run's process may have read the file into a variable that is sent to the worker.
    """
    found = {}
    for entry in entries:
        with suppress(ConfigurationError):
            found[f"tracked {os.fspath(entry)}"] = hashed(tracked_in([entry]).on_disk)
    return found
