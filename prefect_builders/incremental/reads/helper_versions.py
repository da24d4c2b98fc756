"""The version of each of a builder's `@cached` helpers: its code and values, and its stores."""

from __future__ import annotations

from collections.abc import Mapping

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.declarations import CLOCK
from prefect_builders.incremental.fingerprint.helpers import (
    Helper,
    HelperWalk,
    helpers_in,
    walk_of_helper,
)
from prefect_builders.incremental.fingerprint.parts import LENGTH, digest_of_part
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.incremental.reads.active_guard import HelperVersion, code_name
from prefect_builders.incremental.reads.clock import undeclared_readings
from prefect_builders.stores import as_store

HELPER_PART = "cached helper "
"""Before a helper's name, this is the label of its digest among the parts of the fingerprint."""


def helper_versions(whole: Walk, store_digests: Mapping[str, str]) -> dict[str, HelperVersion]:
    """Return the version of each helper that a builder's walk has found, by the helper's name.

    `store_digests` has the digest of each store that the builder's code reads, by its identity.
    """
    versions = {}
    for helper in helpers_in(whole):
        if helper.name in versions:
            raise ConfigurationError(
                f"{whole.name} uses two @cached helpers that are named {helper.name}, and their "
                "results would be mixed up. Rename one, or make them one helper that takes what "
                "differs as an argument."
            )
        walk = walk_of_helper(helper, whole)
        _refuse_clock(helper, walk)
        _refuse_to_outlive_results(helper, whole)
        identities = [as_store(store).identity for store in walk.stores.values()]
        stores = [store_digests[each] for each in identities if each in store_digests]
        functions = [*walk.functions, *walk.setters]
        versions[helper.name] = HelperVersion(
            digest=hashed([digest_of_part(walk), stores], LENGTH),
            is_declared=helper.version is not None,
            functions=tuple(code_name(function.__code__) for function in functions),
            helpers=tuple(sorted(each.name for each in helpers_in(walk))),
        )
    return versions


def _refuse_clock(helper: Helper, walk: HelperWalk) -> None:
    """Refuse a cached helper that reads the clock.

    A builder's `expires` would build an item again, but from the helper's old result.
    """
    if places := undeclared_readings(walk):
        raise ConfigurationError(
            f"{helper.name} is @cached and reads the clock {places[0]}, so its results would never "
            "expire. Pass it the date as an argument. If the time decides no result, write "
            '@cached(untracked=["clock"]).'
        )


def _refuse_to_outlive_results(helper: Helper, whole: Walk) -> None:
    """Refuse a cached helper in a builder whose results expire, unless that is declared.

    A builder's `expires` may be meant for the very service that the helper calls.
    """
    if getattr(whole.builder, "expires", None) is None or CLOCK in helper.untracked:
        return
    raise ConfigurationError(
        f"the results of {whole.name} expire, but {helper.name} is @cached, so its own never do. "
        "If its answers change with time, take @cached off it, and use cache_on, which expires. "
        f'If they depend only on its arguments, write @cached(untracked=["{CLOCK}"]).'
    )
