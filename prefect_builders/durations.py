"""Lengths of time as people type them."""

from __future__ import annotations

import re

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


def seconds_in(text: str) -> float | None:
    """Return the seconds in text such as 90, 90s, 15m, 6h or 1.5d, or None for any other text."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text)
    return float(found[1]) * _SECONDS[found[2]] if found else None
