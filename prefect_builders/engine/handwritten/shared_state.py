"""The state that ties a builder's methods, items or chunks to each other.

A serial run has one copy of every attribute and global. Workers each have their own. So wherever
one part of a build may leave something for another, both must run in the same process. A cache
cannot be told from other state, and counts too, unless the builder declares its `build_mode`.

Each function describes such state in words, or returns "" if it finds none.
"""

from __future__ import annotations

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.handwritten.attribute_use import PROCESSING, WORKING
from prefect_builders.engine.handwritten.reach import Reach
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.encoding import to_bson

_SET_UP_BY_THE_RUN = {"query", "sources", "targets"}


def for_finalize(builder: object) -> str:
    """Describe the state that `finalize` needs from the other methods."""
    if attribute_use.owner_of(builder, "finalize") == "prefect_builders":
        return ""
    written = Reach(builder, *WORKING).changed()
    if shared := written & _names_used(builder, "finalize"):
        return f"finalize uses {min(shared)}, which changes during the build"
    return ""


def outside_the_builder(builder: object) -> str:
    """Describe the class or module state that `process_item` changes, or gets from other methods.

    Unlike the builder's attributes, such state is not kept in step between processes.
    """
    if changed := Reach(builder, *PROCESSING).changed_variables():
        return f"process_item changes {min(changed)}, which belongs to a class or a module"
    written = Reach(builder, "get_items", "update_targets", "finalize").changed_variables()
    if written and (shared := written & _names_used(builder, *PROCESSING)):
        return f"its methods share {min(shared)}, which belongs to a class or a module"
    return ""


def between_batches(builder: object) -> str:
    """Describe what processing or writing one batch leaves behind, which the next may use."""
    if changed := Reach(builder, *PROCESSING, "update_targets").changed():
        return f"{min(changed)} changes from one batch to the next"
    return ""


def between_chunks(builder: object) -> str:
    """Describe the state that would be lost if each chunk had a fresh copy of the builder."""
    return for_finalize(builder) or between_batches(builder) or _given_to_finalize(builder)


def _given_to_finalize(builder: object) -> str:
    """Describe a value that `finalize` shares with the chunks, and whose copies may differ.

    Any function that is given a container may fill it. Data that `connect` makes, such as the time,
    may be different in each chunk.
    """
    if not attribute_use.overrides(builder, "finalize"):
        return ""
    in_finalize = attribute_use.mentioned(builder, "finalize") - _SET_UP_BY_THE_RUN
    made_by_connect = attribute_use.changed(builder, "connect")
    for name in sorted(in_finalize & attribute_use.mentioned(builder, *WORKING)):
        value = vars(builder).get(name)
        if isinstance(value, attribute_use.CONTAINERS):
            return f"finalize uses {name}, which the chunks may change"
        if name in made_by_connect and value is not None and _is_data(value):
            return f"finalize uses {name}, which connect makes anew for each chunk"
    return ""


def _is_data(value: object) -> bool:
    """Return whether a document could hold the value, as it could not a client or a store."""
    try:
        to_bson({"value": value})
    except InvalidDocument:
        return False
    return True


def _names_used(builder: object, *methods: str) -> set[str]:
    """Return the names in these methods, and those of the variables that their helpers use."""
    variables = Reach(builder, *methods).variables
    return attribute_use.mentioned(builder, *methods) | {slot.name for slot in variables}
