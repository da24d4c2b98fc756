"""How one family of builders differs from another: ours, and maggma's as they are.

The rest of the engine asks `adapt(builder)`, and does not know whose builder it has.
"""

from __future__ import annotations

from typing import Any, cast

from prefect_builders.engine.protocol import is_template
from prefect_builders.incremental import marks
from prefect_builders.incremental.user_builder import UserTemplate
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document

LIBRARIES = ("prefect_builders", "maggma")
"""The packages whose methods a builder inherits. Any other method is the user's."""


class Adapter:
    """Anything that has the three methods, such as a subclass of maggma's `Builder`.

    Attributes
    ----------
    is_ours : bool
        Whether it was written for this package, so that its mistakes are refused.
    records_failures : bool
        Whether `process_item` turns an item's error into a result, as templates do.
    inherits_a_sound_prechunk : bool
        Whether an override of `prechunk` may rely on its base class's.
    """

    is_ours = False
    records_failures = False
    inherits_a_sound_prechunk = True

    def __init__(self, builder: object) -> None:
        self.builder = builder

    @property
    def timeout(self) -> float | None:
        """Seconds after which an item is killed."""
        return None

    @property
    def idempotent(self) -> bool:
        return bool(getattr(self.builder, "idempotent", True))

    def is_failure(self, result: Document) -> bool:
        return False

    def key_of(self, failure: Document) -> Any:
        """Return the key in a failure record. Only templates make those, and they have `target`."""
        return get_path(failure, cast(UserTemplate, self.builder).target.key)


class _OurBuilder(Adapter):
    is_ours = True

    @property
    def timeout(self) -> float | None:
        # A pair is a ported builder's own setting, such as for `requests`.
        given: float | tuple[float, ...] | None = getattr(self.builder, "timeout", None)
        return None if isinstance(given, tuple) else given


class _OurTemplate(_OurBuilder):
    records_failures = True

    def is_failure(self, result: Document) -> bool:
        return marks.FIELD in result


class _MaggmaTemplate(Adapter):
    records_failures = True
    inherits_a_sound_prechunk = False  # it loses work
    GRACE_SECONDS = 1  # its own alarm goes first, if it can

    @property
    def timeout(self) -> float | None:
        given: float | None = getattr(self.builder, "timeout", None)
        return given + self.GRACE_SECONDS if given else None

    def is_failure(self, result: Document) -> bool:
        return result.get("state") == "failed"


def adapt(builder: object) -> Adapter:
    bases = [(base.__module__.partition(".")[0], vars(base)) for base in type(builder).__mro__]
    if any(package == "prefect_builders" for package, _ in bases):
        return _OurTemplate(builder) if is_template(builder) else _OurBuilder(builder)
    if any(package == "maggma" and "unary_function" in members for package, members in bases):
        return _MaggmaTemplate(builder)
    return Adapter(builder)
