"""A notebook's code cells as one Python program."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from pathlib import Path

from prefect_builders.errors import ConfigurationError

_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time\b|capture\b)")
_TIMED = re.compile(r"^(\s*(?:[\w, ]+= *)?)%time +")
_MAGIC = re.compile(r"(\s*)(?:(?:[\w, ]+= *)?[%!?]|[\w.]+\?+\s*$)")
_FUTURE = re.compile(r"^from __future__ import .*$", re.MULTILINE)


def notebook_code(path: Path) -> str:
    """The code cells, without IPython's magics and shell lines."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError):
        raise ConfigurationError(f"{path} is not a notebook. Save it again from Jupyter.") from None
    code = "\n".join(_python(text) for text in sources if not _OTHER_LANGUAGE.match(text))
    return "\n".join([*_FUTURE.findall(code), _FUTURE.sub("", code)])


def _python(cell: str) -> str:
    """Only lines that Python refuses are changed: one in a string or brackets may start with %."""
    lines = textwrap.dedent(cell).split("\n")
    while (at := _refused_line(lines)) is not None:
        if _TIMED.match(lines[at]):
            lines[at] = _TIMED.sub(r"\1", lines[at])
        elif magic := _MAGIC.match(lines[at]):
            while lines.pop(at).endswith("\\") and at < len(lines):
                pass
            lines.insert(at, f"{magic[1]}pass")
        else:
            break
    return "\n".join(lines)


def _refused_line(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    return None
