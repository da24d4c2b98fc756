"""The values of a builder's parameters, for saying how the builder has changed.

The manifest can be read by whoever reads the target. So it keeps numbers and flags, and never
text, which could be a secret under any name.
"""

from __future__ import annotations

from prefect_builders.incremental.fingerprint.parameters import is_secret, parameters
from prefect_builders.incremental.fingerprint.parts import Fingerprint
from prefect_builders.incremental.manifest.record import Manifest

PARAMETER = "parameter "


def shown_values(builder: object, fingerprint: Fingerprint) -> list[list[str]]:
    """Return the name and the value of each part that is a parameter, and a number or a flag."""
    whole = vars(builder).get("whole", builder)  # of which a map-reduce's phase is a part
    return [
        [PARAMETER + name, repr(value)]
        for name, value in parameters(whole).items()
        if PARAMETER + name in fingerprint.parts
        and type(value) in (bool, int, float, type(None))
        and not is_secret(name, value)
    ]


def changes_in_words(builder: object, fingerprint: Fingerprint, before: Manifest) -> list[str]:
    """Name each part that differs from the record, as in "parameter factor (was 2, is 3)"."""
    old_values = {pair[0]: pair[1] for pair in before.values}
    new_values = {pair[0]: pair[1] for pair in shown_values(builder, fingerprint)}
    changes = []
    for part in before.changed_parts(fingerprint):
        values = []
        if part in old_values:
            values.append(f"was {old_values[part]}")
        if part in new_values:
            values.append(f"is {new_values[part]}")
        changes.append(f"{part} ({', '.join(values)})" if values else part)
    return changes
