"""The environment variables that a builder's code may read while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Set

from prefect_builders.incremental.fingerprint.attributes import Use
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.computed_names import ENVIRONMENT_READERS


def variables_named(use: Use, slots: Iterable[Slot], held: Set[str]) -> Iterator[Slot]:
    """If the code uses the environment at all, any text in it may be the name of a variable.

    That covers a name that is passed to a helper, or kept in a constant or a parameter. Text
    such as `RATE_` or `_RATE` may be part of a name that the code puts together.

    The texts `held` inside lists, dicts and objects are mostly data, such as `Role.USER`. They
    are taken for names only if the code reads a variable whose name is not written out.
    """
    values = [(slot.name, slot.value) for slot in slots]
    readers = {name for name, value in values if value is os.environ or value is os.getenv}
    computed = use.computes_variable or bool(readers - ENVIRONMENT_READERS)
    if computed or readers or use.words & ENVIRONMENT_READERS or use.imported & ENVIRONMENT_READERS:
        names = {*use.deciding_words, *(value for _, value in values if type(value) is str)}
        names.update(held if computed else ())
        # A shell sets `_` to the command, and code uses it to join words.
        names = {name for name in names if name.strip("_")}
        starts = tuple(name for name in names if name.endswith("_"))
        ends = tuple(name for name in names if name.startswith("_"))
        present = set(os.environ)
        names.update(name for name in present if name.startswith(starts) or name.endswith(ends))
        for name in sorted(name for name in names if name.isidentifier() or name in present):
            yield Slot(os.environ, name, os.environ.get(name, MISSING))
