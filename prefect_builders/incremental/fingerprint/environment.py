"""The environment variables that a builder's code may read while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Set

from prefect_builders.incremental.fingerprint.changes import MISSING, Slot

_READERS = {"environ", "getenv"}


def variables_named(words: Set[str], slots: Iterable[Slot], texts: Set[str]) -> Iterator[Slot]:
    """If the code uses the environment at all, any text in it may be the name of a variable.

    That covers a name that is passed to a helper, or kept in a constant or a parameter. Text
    such as `RATE_` or `_RATE` may be part of a name that the code puts together.
    """
    values = [slot.value for slot in slots]
    if words & _READERS or any(each is os.environ or each is os.getenv for each in values):
        names = {*texts, *(each for each in values if type(each) is str)}
        # A shell sets `_` to the command, and code uses it to join words.
        names = {name for name in names if name.strip("_")}
        starts = tuple(name for name in names if name.endswith("_"))
        ends = tuple(name for name in names if name.startswith("_"))
        names.update(name for name in os.environ if name.startswith(starts) or name.endswith(ends))
        for name in sorted(filter(str.isidentifier, names)):
            yield Slot(os.environ, name, os.environ.get(name, MISSING))
