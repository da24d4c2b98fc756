"""The environment variables that a builder's code may read while it runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Set

from prefect_builders.incremental.fingerprint.attributes import NameUsage
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.computed_names import ENVIRONMENT_READERS

_EXPANDED = re.compile(r"\$\{?(\w+)")


def variables_named(use: NameUsage, slots: Iterable[Slot], held: Set[str]) -> Iterator[Slot]:
    """If the code uses the environment at all, any text in it may be the name of a variable.

    That covers a name that is passed to a helper, or kept in a constant or a parameter. Text
    such as `RATE_` or `_RATE` may be part of a name that the code puts together.

    The texts `held` inside lists, dicts and objects are mostly data, such as `Role.USER`. They
    are taken for names only if the code reads a variable whose name is not written out.
    """
    values = [(slot.name, slot.value) for slot in slots]
    readers = {name for name, value in values if value is os.environ or value is os.getenv}
    computed = use.computes_variable or bool(readers - ENVIRONMENT_READERS)
    words = use.words | use.imported
    expands = "expandvars" in words or any(value is os.path.expandvars for _, value in values)
    if computed or expands or readers or words & ENVIRONMENT_READERS:
        names = {*use.run_words, *(value for _, value in values if type(value) is str)}
        names.update(held if computed else ())
        if expands:
            names.update([name for text in (*names, *held) for name in _EXPANDED.findall(text)])
        # A shell sets `_` to the command, and code uses it to join words.
        names = {name for name in names if name.strip("_")}
        starts = tuple(name for name in names if name.endswith("_"))
        ends = tuple(name for name in names if name.startswith("_"))
        present = set(os.environ)
        names.update(name for name in present if name.startswith(starts) or name.endswith(ends))
        for name in sorted(name for name in names if name.isidentifier() or name in present):
            yield Slot(os.environ, name, os.environ.get(name, MISSING))
