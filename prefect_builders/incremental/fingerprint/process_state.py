"""What the process supplies to a builder's code, which counts once a walk has seen all that code.

That is the decimal context, the values that other builders' runs have left, and the environment.
"""

from __future__ import annotations

from typing import Any

from prefect_builders.incremental.fingerprint import (
    indirect,
    settings_models,
    settings_use,
)
from prefect_builders.incremental.fingerprint.changes import (
    FINALIZE,
    Slot,
    authors_of,
    with_history,
)
from prefect_builders.incremental.fingerprint.entries import EntryRecorder, FingerprintEntry
from prefect_builders.incremental.fingerprint.environment import variables_named

_DATA_TYPES = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
COMPUTED_IMPORTS = "import_module"
"""In `untracked`, this says that the modules imported by a computed name decide no result."""


def settings_fields_to_leave_out(walk: EntryRecorder) -> dict[type, set[str]]:
    """Return the fields of each settings class that are untracked, or that nothing reads."""
    values = list(walk.counted.values())
    left_out = {}
    for model in _settings_models(walk):
        fields = {
            name
            for name in model.model_fields
            if settings_models.variable_for(model, name) in walk.untracked
        }
        if not walk.has_version:  # With a version, an edit of the code must change nothing.
            words = walk.usage.words
            fields |= settings_use.unread_fields(model, walk.functions, values, words)
        if fields:
            left_out[model] = fields
    return left_out


def count_process_state(walk: EntryRecorder) -> None:
    """Count what the process supplies to the visited code, and complete `names`."""
    walk.count("decimal context", indirect.decimal_context(), "decimal")
    _count_handed_over(walk)
    _count_environment(walk)
    # `untracked` may name an attribute that has no value yet, as one that `connect` will set.
    # It may not name a key of a dict that counts, as that would leave nothing out.
    walk.names |= (walk.usage.attributes | walk.usage.altered) - walk.texts_in_values()
    walk.names |= walk.origins.packages | {COMPUTED_IMPORTS}


def _count_handed_over(walk: EntryRecorder) -> None:
    """Count what another builder's run left in a variable that this builder only reads."""
    for value in walk.counted.values():
        if not value.was_changed_by_a_run:
            continue
        slot = value.slot
        authors = authors_of(slot, value.present)
        is_own_cache = slot.name in walk.usage.altered or walk.name in authors
        is_result = isinstance(slot.value, _DATA_TYPES) or FINALIZE in authors
        if is_result and not is_own_cache:
            walk.handed_over.add(slot.key)
            label = f"what a run left in {slot.name}"
            walk.entries.append(FingerprintEntry(label, value.present.digest))


def _count_environment(walk: EntryRecorder) -> None:
    """Count the environment variables that the code reads, itself or through settings classes."""
    models = _settings_models(walk)
    texts = walk.texts_in_values()
    for model in models:
        texts -= settings_models.own_texts(model)
    for slot in variables_named(walk.usage, walk.slots, texts):
        walk.count(f"environment variable {slot.name}", slot, slot.name)
    for model in models:
        for variable, slot in settings_models.fields_of(model):
            walk.names |= {variable, slot.name}
            if slot.name not in walk.left_out.get(model, ()):
                _count_settings_field(walk, f"environment variable {variable}", slot)


def _count_settings_field(walk: EntryRecorder, label: str, slot: Slot) -> None:
    digest = walk.count(label, slot, slot.name).digest
    # A cached instance may still have the value that this process began with.
    with_earlier_value = with_history((slot.holder, slot.name), digest)
    if with_earlier_value != digest:
        walk.entries.append(FingerprintEntry(label, with_earlier_value))


def _settings_models(walk: EntryRecorder) -> list[Any]:
    return [node for node in walk.nodes if settings_models.is_settings_model(node)]
