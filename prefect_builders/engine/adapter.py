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
    """The facts about a builder that depend on which library its base class comes from.

    This base class serves any object that has `get_items`, `process_item` and `update_targets`,
    such as a subclass of maggma's `Builder`. The subclasses below serve the other families.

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
        """Say whether a result of `process_item` is a failure record."""
        return False

    def key_of(self, failure: Document) -> Any:
        """Return the key in a failure record. Only templates make those, and they have `target`."""
        return get_path(failure, cast(UserTemplate, self.builder).target.key)


class _OurBuilder(Adapter):
    """The adapter for a subclass of this package's `Builder`."""

    is_ours = True

    @property
    def timeout(self) -> float | None:
        # A tuple is not our timeout: a ported builder may keep (connect, read) for `requests`.
        given: float | tuple[float, ...] | None = getattr(self.builder, "timeout", None)
        return None if isinstance(given, tuple) else given


class _OurTemplate(_OurBuilder):
    """The adapter for one of this package's templates."""

    records_failures = True

    def is_failure(self, result: Document) -> bool:
        return marks.FIELD in result


class _MaggmaTemplate(Adapter):
    """The adapter for maggma's `MapBuilder`, `GroupBuilder` and their subclasses."""

    records_failures = True
    inherits_a_sound_prechunk = False  # The chunks of maggma's own `prechunk` lose work.
    GRACE_SECONDS = 1  # This lets maggma's own timeout fire before the worker is killed.

    @property
    def timeout(self) -> float | None:
        given: float | None = getattr(self.builder, "timeout", None)
        return given + self.GRACE_SECONDS if given else None

    def is_failure(self, result: Document) -> bool:
        return result.get("state") == "failed"


def adapt(builder: object) -> Adapter:
    """Return the adapter for a builder, chosen by the packages that define its base classes."""
    bases = [(base.__module__.partition(".")[0], vars(base)) for base in type(builder).__mro__]
    if any(package == "prefect_builders" for package, _ in bases):
        return _OurTemplate(builder) if is_template(builder) else _OurBuilder(builder)
    if any(package == "maggma" and "unary_function" in members for package, members in bases):
        return _MaggmaTemplate(builder)
    return Adapter(builder)
