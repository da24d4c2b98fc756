"""Builders described by a monty JSON or YAML file, as mrun reads them."""

from __future__ import annotations

import gzip
import json
from pathlib import Path
from typing import Any

from prefect_builders.builders.checks import is_builder
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.encoding import parse_json
from prefect_builders.stores.secrets import remember

MAX_BYTES = 64 * 2**20


def read_spec(path: Path) -> Any:
    from monty.json import MontyDecoder

    spec = _parse(path)
    remember(spec)
    decoded = MontyDecoder().process_decoded(spec)
    for number, entry in enumerate(decoded if isinstance(decoded, list) else [decoded], 1):
        if not is_builder(entry):
            which = f"entry {number} of {path}" if isinstance(decoded, list) else path
            raise ConfigurationError(f"{which} is not a builder: it {_fault(entry)}.")
    return decoded


def _fault(entry: Any) -> str:
    if isinstance(entry, dict) and "@module" in entry and "@class" in entry:
        return f"names {entry['@class']}, which is not a builder class in {entry['@module']}"
    return 'needs "@module" and "@class", and the arguments of that class'


def _parse(path: Path) -> Any:
    """Errors give the line and not its text, which may hold a password."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError

    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    with (gzip.open if suffixes[-1] == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_BYTES + 1)
        except UnicodeError:
            raise ConfigurationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise ConfigurationError(f"{path} is over {MAX_BYTES // 2**20} MB, too large for a spec.")
    try:
        return parse_json(text) if ".json" in suffixes else YAML(typ="safe", pure=True).load(text)
    except json.JSONDecodeError as error:
        raise ConfigurationError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except MarkedYAMLError as error:
        problem = str(error.problem).partition(" with value")[0]
        raise ConfigurationError(
            f"{path}, line {error.problem_mark.line + 1}: {problem}."
        ) from None
