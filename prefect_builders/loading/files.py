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
from typing import Any, NamedTuple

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
_NOT_USER_CODE = {*sys.stdlib_module_names, "monty", "prefect_builders"}
_builders_in: dict[str, list[Any]] = {}
"""The builders in each `FILE[:NAME]` that has been loaded."""


class FileArgument(NamedTuple):
    """The parts of `FILE[:NAME]`: a path or a module's name, and the variable if one is named."""

    location: str
    variable: str | None


def split_name(target: str) -> FileArgument:
    """Split `FILE[:NAME]`. A colon that no identifier follows is part of the path."""
    location, colon, variable = target.rpartition(":")
    if colon and variable.isidentifier():
        return FileArgument(location, variable)
    return FileArgument(target, None)


def load(target: str) -> Any:
    """Return the object, or the list, that a Python file, notebook, module or monty spec holds."""
    location, name = split_name(target)
    path = Path(location).expanduser()
    try:
        if path.is_file() and path.suffix.lower() not in CODE_SUFFIXES:  # mrun's rule
            described = _from_spec(path, name)
            _note_builders(target, [described])
            return described
        module = _run_file(path) if path.is_file() else _import(location)
        _note_builders(target, list(vars(module).values()))
    except BuildersError as error:
        raise ConfigurationError(str(error)) from None
    except (Exception, SystemExit) as error:  # noqa: BLE001
        lines = [f"{location} cannot be loaded: {headline(error)}", *_user_frames(error)]
        raise ConfigurationError("\n".join(lines)) from None
    return _variable_of(module, location, name)


def _variable_of(module: ModuleType, location: str, name: str | None) -> object:
    """Return the named variable, or else the one that has a conventional name."""
    candidates = (name,) if name else CONVENTIONS
    for candidate in candidates:
        if hasattr(module, candidate):
            return getattr(module, candidate)
    message = f"{location} has no {' or '.join(reversed(candidates))}."
    others = [f"{location}:{other}" for other, value in vars(module).items() if is_builder(value)]
    if others:
        message += f" Try {' or '.join(others)}."
    raise ConfigurationError(message)


def _note_builders(target: str, variables: list[Any]) -> None:
    """Record that a file's builders are listed together, and how to load each one again."""
    builders = list(builders_among(variables))
    _builders_in[target] = builders
    list_together(builders)
    for position, builder in enumerate(builders):
        note_loader(builder, partial(_builder_at, target, position))


def _builder_at(target: str, position: int) -> Any:
    """Load the file again, and return the builder at this position among its builders."""
    load(target)
    return _builders_in[target][position]


def _user_frames(error: BaseException) -> list[str]:
    """Return the user's part of a traceback, without source text, which may hold a password."""
    lines = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _NOT_USER_CODE:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {number}, in {code.co_name}')
    return lines[-MAX_FRAMES:]


def _from_spec(path: Path, name: str | None) -> Any:
    """Read a JSON or YAML spec, whose classes may be in its folder or in the working one."""
    if name:
        raise ConfigurationError(f"{path} is a spec, which has no variables. Leave out :{name}.")
    _add_to_import_path(Path.cwd())
    _add_to_import_path(path.resolve().parent)
    return read_spec(path)


def _add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(name: str) -> ModuleType:
    """Import the module of this name. It is called for a name that is not a file."""
    if name.endswith(_FILE_SUFFIXES) or not all(part.isidentifier() for part in name.split(".")):
        if Path(name).is_dir():
            raise ConfigurationError(
                f"{name} is a folder. Give the file that defines the builders."
            )
        raise ConfigurationError(f"there is no file {name}.")
    _add_to_import_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, but something that it imports does not
        raise ConfigurationError(f"there is no file or module {name}.") from None


def _module_name_for(path: Path) -> str:
    """Return a module name for a loose file: its own, unless that would hide another module."""
    name = re.sub(r"\W", "_", path.stem)
    file_of_namesake = getattr(sys.modules.get(name), "__file__", str(path))
    if name in sys.stdlib_module_names or file_of_namesake != str(path):
        return f"_builders_{name}"
    return name


def _run_file(path: Path) -> ModuleType:
    """Run a file as a module. It is compiled afresh, as cached bytecode can miss a quick edit."""
    path = path.resolve()
    root = path.parent
    packages: list[str] = []
    while (root / "__init__.py").is_file():
        packages.insert(0, root.name)
        root = root.parent
    _add_to_import_path(root)
    if packages and path.suffix == ".py" and path.stem.isidentifier():
        # A file in a package is imported, so that its relative imports work.
        dotted_name = ".".join([*packages, path.stem])
        return importlib.import_module(dotted_name.removesuffix(".__init__"))
    module = ModuleType(_module_name_for(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if path.suffix.lower() == ".ipynb":
        vars(module)["display"] = lambda *_, **__: None  # IPython has it without an import
        source = notebook_code(path)
        filename = f"{path} (code cells)"
        # Tracebacks and the fingerprint read the source from this cache.
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    else:
        filename = str(path)
        with open_source(path) as file:
            source = file.read()
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    return module
