"""Code and variables that count although no function refers to them.

There are three kinds: the subclasses that `__subclasses__()` finds, the variables that a pandas
expression names after `@`, and the context of `decimal`.
"""

from __future__ import annotations

import decimal
import gc
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.settings import is_builder_class
from prefect_builders.incremental.fingerprint.syntax import Dotted

_AT_NAME = re.compile(r"(?<!\w)@ *(\w+(?:\.\w+)*)")


def subclasses_of(nodes: Iterable[Any]) -> Iterator[Slot]:
    """Yield a slot for each class's subclasses. Their order counts, as the first may win."""
    for kind in nodes:
        if isinstance(kind, type) and not is_builder_class(kind):
            yield Slot(kind, "__subclasses__", None, partial(_subclasses, kind)).now()


def _subclasses(kind: type) -> list[type]:
    listed: Callable[[type], list[type]] = type.__subclasses__  # a metaclass has no bound one
    names = [(each.__module__, each.__qualname__) for each in listed(kind)]
    if len(set(names)) < len(names):
        gc.collect()  # a class that was replaced, as by `slots=True`, is listed until then
    # Other builders that share a mixin are no part of this one.
    return [each for each in listed(kind) if not is_builder_class(each)]


def names_after_at(texts: Iterable[str]) -> list[Dotted]:
    """Return the variables in a pandas expression, such as `x > @config.LIMIT`."""
    found = {name for text in texts if "@" in text for name in _AT_NAME.findall(text)}
    return [tuple(name.split(".")) for name in sorted(found)]


def decimal_context() -> Slot:
    """Return the precision and rounding of decimals, unless they are Python's defaults."""

    def settings() -> Any:
        found = decimal.getcontext().prec, decimal.getcontext().rounding
        return MISSING if found == (28, decimal.ROUND_HALF_EVEN) else found

    return Slot(decimal, "decimal", None, settings).now()
