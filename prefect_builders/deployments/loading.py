"""From `FILE[:NAME]` to the builders that it names. Nothing here imports Prefect."""

from __future__ import annotations

import importlib
import json
import linecache
import re
import sys
from pathlib import Path
from tokenize import open as open_source
from types import ModuleType
from typing import Any

from prefect_builders.builders.checks import is_builder
from prefect_builders.deployments.specs import read_spec
from prefect_builders.errors import BuildersError, ConfigurationError
from prefect_builders.workers import explain

CONVENTIONS = ("__builders__", "__builder__")
SPEC_SUFFIXES = {".json", ".yaml", ".yml"}
_TIMED = re.compile(r"^([ \t]*)%time +", re.MULTILINE)
_MAGIC = re.compile(r"^([ \t]*)(?:(?:\w+ *= *)?[%!](?!=)[A-Za-z%].*|[\w.]+\?+)$", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import .*$", re.MULTILINE)


def split_name(target: str) -> tuple[str, str | None]:
    place, colon, name = target.rpartition(":")
    return (place, name) if colon and name.isidentifier() else (target, None)


def load(target: str) -> Any:
    """What a Python file, a notebook, a module or a monty spec holds: one object, or a list."""
    place, name = split_name(target)
    path = Path(place).expanduser()
    try:
        if path.is_file() and SPEC_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]}:
            return _from_spec(path, name)
        module = _run_file(path) if path.is_file() else _import(place)
    except BuildersError as error:
        raise ConfigurationError(str(error)) from None
    except (Exception, SystemExit) as error:  # noqa: BLE001
        raise ConfigurationError(f"{place} cannot be loaded: {explain(error)}") from None
    for candidate in [name] if name else CONVENTIONS:
        if hasattr(module, candidate):
            return getattr(module, candidate)
    found = [f"{place}:{name}" for name, value in vars(module).items() if is_builder(value)]
    lacks = f"{place} has no {name or ' or '.join(reversed(CONVENTIONS))}."
    raise ConfigurationError(f"{lacks} Try {' or '.join(found)}." if found else lacks)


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
    looks_like_file = name.endswith((".py", ".ipynb", *SPEC_SUFFIXES))
    if looks_like_file or not all(part.isidentifier() for part in name.split(".")):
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
    if path.suffix == ".ipynb":
        source, filename = _notebook_code(path), f"{path} (code cells)"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    else:
        with open_source(path) as file:
            source = file.read()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    return module


def _notebook_code(path: Path) -> str:
    """The code cells as one program, without IPython's magics and shell lines."""
    cells = json.loads(path.read_bytes())["cells"]
    sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    python = (text for text in sources if not re.match(r"\s*%%(?!time\b|capture\b)", text))
    code = "\n".join(
        text if _compiles(text) else _MAGIC.sub(r"\1pass", _TIMED.sub(r"\1", text))
        for text in python
    )
    return "\n".join([*_FUTURE.findall(code), _FUTURE.sub("", code)])


def _compiles(text: str) -> bool:
    try:
        compile(text, "cell", "exec", dont_inherit=True)
    except SyntaxError:
        return False
    return True
