"""The environment variables that a builder's code may read while it runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Set

from prefect_builders.incremental.fingerprint.attributes import NameUsage
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.computed_names import ENVIRONMENT_READERS

_EXPANDED = re.compile(r"\$\{?(\w+)")


def variables_named(usage: NameUsage, slots: list[Slot], held: Set[str]) -> Iterator[Slot]:
    """Yield the environment variables that the code may read.

    If the code uses the environment at all, any string in it may be the name of a variable. That
    covers a name that is passed to a helper, or kept in a constant or a parameter.

    The strings `held` inside lists, dicts and objects are mostly data, such as `Role.USER`. They
    are taken for names only if the code reads a variable whose name is not written out.
    """
    words = usage.words | usage.imported
    readers = {slot.name for slot in slots if slot.value is os.environ or slot.value is os.getenv}
    # The uses of a reader under another name have not been examined.
    computes_names = usage.computes_variable or bool(readers - ENVIRONMENT_READERS)
    expands = "expandvars" in words or any(slot.value is os.path.expandvars for slot in slots)
    if not (computes_names or expands or readers or words & ENVIRONMENT_READERS):
        return
    names = usage.run_words | {slot.value for slot in slots if type(slot.value) is str}
    if computes_names:
        names |= held
    if expands:
        names |= {name for text in names | held for name in _EXPANDED.findall(text)}
    # A shell sets `_` to the command, and code uses it to join words.
    names = {name for name in names if name.strip("_")}
    present = set(os.environ)
    for name in sorted(names | _completions_of(names)):
        if name.isidentifier() or name in present:
            yield Slot(os.environ, name, os.environ.get(name, MISSING))


def _completions_of(names: Set[str]) -> set[str]:
    """Return the variables that code could put together from a part like `RATE_` or `_RATE`."""
    starts = tuple(name for name in names if name.endswith("_"))
    ends = tuple(name for name in names if name.startswith("_"))
    return {name for name in os.environ if name.startswith(starts) or name.endswith(ends)}
