"""From `FILE[:NAME]` to the builders that it names. Nothing here imports Prefect."""

from __future__ import annotations

import importlib
import linecache
import re
import sys
import traceback
from functools import partial
from pathlib import Path
from tokenize import open as open_source
from types import ModuleType
from typing import Any

from prefect_builders.engine.protocol import is_builder
from prefect_builders.engine.template.second_load import note_loader
from prefect_builders.errors import BuildersError, ConfigurationError
from prefect_builders.incremental.manifest.listing import list_together
from prefect_builders.loading.notebooks import notebook_code
from prefect_builders.loading.runnables import builders_among
from prefect_builders.loading.specs import read_spec
from prefect_builders.workers.faults import MAX_FRAMES, headline

CONVENTIONS = ("__builders__", "__builder__")
CODE_SUFFIXES = (".py", ".ipynb")
_FILE_SUFFIXES = (*CODE_SUFFIXES, ".json", ".yaml", ".yml")
_PLUMBING = {*sys.stdlib_module_names, "monty", "prefect_builders"}
_builders_in: dict[str, list[Any]] = {}
"""Those of each target that has been loaded."""


def split_name(target: str) -> tuple[str, str | None]:
    place, colon, name = target.rpartition(":")
    return (place, name) if colon and name.isidentifier() else (target, None)


def load(target: str) -> Any:
    """What a Python file, a notebook, a module or a monty spec holds: one object, or a list."""
    place, name = split_name(target)
    path = Path(place).expanduser()
    try:
        if path.is_file() and path.suffix.lower() not in CODE_SUFFIXES:  # mrun's rule
            described = _from_spec(path, name)
            _note_builders(target, [described])
            return described
        module = _run_file(path) if path.is_file() else _import(place)
        _note_builders(target, list(vars(module).values()))
    except BuildersError as error:
        raise ConfigurationError(str(error)) from None
    except (Exception, SystemExit) as error:  # noqa: BLE001
        lines = [f"{place} cannot be loaded: {headline(error)}", *_places(error)]
        raise ConfigurationError("\n".join(lines)) from None
    for candidate in [name] if name else CONVENTIONS:
        if hasattr(module, candidate):
            return getattr(module, candidate)
    found = [f"{place}:{name}" for name, value in vars(module).items() if is_builder(value)]
    lacks = f"{place} has no {name or ' or '.join(reversed(CONVENTIONS))}."
    raise ConfigurationError(f"{lacks} Try {' or '.join(found)}." if found else lacks)


def _note_builders(target: str, variables: list[Any]) -> None:
    builders = _builders_in[target] = list(builders_among(variables))
    list_together(builders)
    for position, builder in enumerate(builders):
        note_loader(builder, partial(_builder_at, target, position))


def _builder_at(target: str, position: int) -> Any:
    load(target)
    return _builders_in[target][position]


def _places(error: BaseException) -> list[str]:
    """Where it was raised, without the lines' text, which may hold a password not yet known."""
    return [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    ][-MAX_FRAMES:]


def _from_spec(path: Path, name: str | None) -> Any:
    if name:
        raise ConfigurationError(f"{path} is a spec, which has no variables. Leave out :{name}.")
    _look_in(Path.cwd())
    _look_in(path.resolve().parent)
    return read_spec(path)


def _look_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(name: str) -> ModuleType:
    if name.endswith(_FILE_SUFFIXES) or not all(part.isidentifier() for part in name.split(".")):
        if Path(name).is_dir():
            raise ConfigurationError(
                f"{name} is a folder. Give the file that defines the builders."
            )
        raise ConfigurationError(f"there is no file {name}.")
    _look_in(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(f"there is no file or module {name}.") from None


def _run_file(path: Path) -> ModuleType:
    """Run a file as a module. It is compiled afresh, as cached bytecode can miss a quick edit."""
    path = path.resolve()
    root, package = path.parent, list[str]()
    while (root / "__init__.py").is_file():
        root, package = root.parent, [root.name, *package]
    _look_in(root)
    if package and path.suffix == ".py" and path.stem.isidentifier():
        return importlib.import_module(".".join([*package, path.stem]).removesuffix(".__init__"))
    name, filename = re.sub(r"\W", "_", path.stem), str(path)
    if (
        name in sys.stdlib_module_names
        or getattr(sys.modules.get(name), "__file__", filename) != filename
    ):
        name = f"_builders_{name}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if path.suffix.lower() == ".ipynb":
        vars(module)["display"] = lambda *_, **__: None  # IPython has it without an import
        source, filename = notebook_code(path), f"{path} (code cells)"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    else:
        with open_source(path) as file:
            source = file.read()
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    return module
