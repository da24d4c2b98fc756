"""A notebook's code cells as one Python program."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from pathlib import Path

from prefect_builders.errors import ConfigurationError

# A cell magic such as %%bash. The cells of %%time and %%capture are still Python.
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time\b|capture\b)")
# `%time work()` or `x = %time work()`, whose statement is kept.
_TIMED = re.compile(r"^(\s*(?:[\w, ]+= *)?)%time +")
# `%magic`, `!command`, `x = !command` or `name?`, with the indentation as group 1.
_MAGIC = re.compile(r"(\s*)(?:(?:[\w, ]+= *)?[%!?]|[\w.]+\?+\s*$)")
_FUTURE = re.compile(r"^from __future__ import .*$", re.MULTILINE)


def notebook_code(path: Path) -> str:
    """Return the notebook's code cells, without IPython's magics and shell lines."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError):
        raise ConfigurationError(f"{path} is not a notebook. Save it again from Jupyter.") from None
    code = "\n".join(_python(text) for text in sources if not _OTHER_LANGUAGE.match(text))
    # Any cell may import from `__future__`, but a program must do so first.
    return "\n".join([*_FUTURE.findall(code), _FUTURE.sub("", code)])


def _python(cell: str) -> str:
    """Return a cell as plain Python.

    Only lines that Python refuses are changed, since a line in a string or in brackets may start
    with a percent sign too.
    """
    lines = textwrap.dedent(cell).split("\n")
    while (at := _refused_line(lines)) is not None:
        if _TIMED.match(lines[at]):
            lines[at] = _TIMED.sub(r"\1", lines[at])
        elif magic := _MAGIC.match(lines[at]):
            last = at
            while lines[last].endswith("\\") and last + 1 < len(lines):
                last += 1
            indentation = magic[1]
            lines[at : last + 1] = [f"{indentation}pass"]
        else:
            break
    return "\n".join(lines)


def _refused_line(lines: list[str]) -> int | None:
    """Return the index of the first line with a syntax error, or None if there is none."""
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    return None
