"""Builders described by a monty JSON or YAML file, as mrun reads them."""

from __future__ import annotations

import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Any

from prefect_builders.engine.protocol import is_builder
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.encoding import parse_json
from prefect_builders.stores.secrets import remember

_MEGABYTE = 2**20
MAX_BYTES = 64 * _MEGABYTE
# A password without quotes is read as a tag if it starts with !, and as an alias with *.
_QUOTED_VALUE = re.compile(r"( with value|(?<=tag) |(?<=alias) |(?<=handle) ).*", re.DOTALL)
_NEEDS_QUOTES = re.compile(r"tag$|alias$|'@'")


def read_spec(path: Path) -> Any:
    """Return the builder, or the list of builders, that a spec describes."""
    from monty.json import MontyDecoder

    spec = _parse(path)
    remember(spec)
    _check_classes(spec, path)
    decoded = MontyDecoder().process_decoded(spec)
    entries = decoded if isinstance(decoded, list) else [decoded]
    for number, entry in enumerate(entries, 1):
        if not is_builder(entry):
            which = f"entry {number} of {path}" if isinstance(decoded, list) else path
            raise ConfigurationError(
                f'{which} is not a builder: it needs "@module" and "@class" to name one, '
                "and the arguments of that class."
            )
    return decoded


def _check_classes(value: Any, path: Path) -> None:
    """Check each class that the spec names. monty would silently leave a missing one as a dict."""
    from monty.json import MSONable

    if isinstance(value, dict):
        module = value.get("@module")
        name = value.get("@class")
        if module and name and name not in MSONable.REDIRECT.get(module, {}):
            _check_flags(_import_class(module, name, path), value, path)
        _check_classes(list(value.values()), path)
    elif isinstance(value, list):
        for inner in value:
            _check_classes(inner, path)


def _import_class(module: str, name: str, path: Path) -> Any:
    if module == "__main__":
        raise ConfigurationError(
            f"{path} names {name} in __main__, the script that wrote it. "
            'Set "@module" to a module that has this class.'
        )
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"{path} names {name} in {module}: {error}.") from None
    if found is None:
        raise ConfigurationError(f"{path} names {name}, which is not in {module}.")
    return found


def _check_flags(kind: Any, given: dict[str, Any], path: Path) -> None:
    """Refuse text as the value of a flag.

    In YAML 1.2 `no` is text, and any text is true. So `delete_orphans: no` would delete.
    """
    constructors = [base.__init__ for base in getattr(kind, "__mro__", ())]
    for constructor in filter(inspect.isfunction, constructors):
        for name, parameter in inspect.signature(constructor).parameters.items():
            annotation = str(parameter.annotation)
            takes_a_flag = isinstance(parameter.default, bool) or "bool" in annotation
            takes_text = "str" in annotation
            if takes_a_flag and not takes_text and isinstance(given.get(name), str):
                raise ConfigurationError(
                    f"{path}: {name} of {kind.__name__} is the text {given[name]!r}. "
                    "Write true or false, without quotes."
                )


def _parse(path: Path) -> Any:
    """Parse JSON or YAML. An error gives the line's number but not its text, for passwords."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    text = _read(path)
    is_yaml = {".yaml", ".yml"} & {suffix.lower() for suffix in path.suffixes}
    try:
        return YAML(typ="safe", pure=True).load(text) if is_yaml else parse_json(text)
    except json.JSONDecodeError as error:
        problem = f"this is not valid JSON ({error.msg}: column {error.colno})"
        raise ConfigurationError(f"{path}, line {error.lineno}: {problem}.") from None
    except MarkedYAMLError as error:
        problem = _QUOTED_VALUE.sub("", str(error.problem)).removeprefix("but ")
        hint = ""
        if _NEEDS_QUOTES.search(problem):
            hint = " Put quotes around text that starts with @, ! or *."
        raise ConfigurationError(
            f"{path}, line {error.problem_mark.line + 1}: {problem}.{hint}"
        ) from None
    except (ValueError, YAMLError) as error:
        raise ConfigurationError(f"{path}: {str(error).splitlines()[0]}.") from None


def _read(path: Path) -> str:
    """Return the text of a spec, which may be compressed."""
    from monty.io import zopen

    try:
        with zopen(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read(MAX_BYTES + 1)
    except UnicodeError:
        raise ConfigurationError(
            f"{path} is not UTF-8 text. If it is a JSON or YAML spec, save it as UTF-8. If it "
            "holds data, give the file that defines the builders instead."
        ) from None
    if len(text) > MAX_BYTES:
        raise ConfigurationError(
            f"{path} is over {MAX_BYTES // _MEGABYTE} MB, too large for a spec."
        )
    return text
