"""Markdown for the Prefect UI, in which users' text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from prefect_builders.stores.secrets import redact

MAX_CELL = 300


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def text(value: str, limit: int = MAX_CELL) -> str:
    """Users' text as a code span, the one form that both Prefect UIs leave as it is."""
    line = " ".join(redact(value).split())
    line = line if len(line) <= limit else f"{line[:limit]}…"
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if line else ""


def block(value: str) -> str:
    """Users' text with its lines and indentation."""
    fence = _fence(value, 3)
    return f"{fence}text\n{redact(value)}\n{fence}"


def slug(name: str) -> str:
    """The name as part of an artifact's key."""
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))


def name_on_card(name: str) -> str:
    """The start of a card's one short line: the name, if the key above it cannot spell that."""
    return "" if name.isascii() else f"{text(name)} "


def _cell(content: str) -> str:
    # A bar ends the cell even in a code span, unless an odd number of backslashes comes before it.
    return re.sub(r"(\\*)\|", r"\1\1\\|", content)


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
