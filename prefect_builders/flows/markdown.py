"""Markdown for the Prefect UI, in which users' text stays text."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence

from prefect_builders.stores.secrets import redact

MAX_CELL = 300
DIGEST_LENGTH = 8


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. Pass the user's text in its cells through `text` first."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def text(value: str, limit: int = MAX_CELL) -> str:
    """Return the user's text as a code span, the one form that both Prefect UIs leave alone."""
    line = " ".join(redact(value).split())
    if not line:
        return ""
    if len(line) > limit:
        line = f"{line[:limit]}…"
    fence = _fence(line, least=1)
    return f"{fence} {line} {fence}"


def block(value: str) -> str:
    """Return the user's text as a code block, which keeps its lines and its indentation."""
    fence = _fence(value, least=3)
    return f"{fence}text\n{redact(value)}\n{fence}"


def slug(name: str) -> str:
    """Return the name as part of an artifact's key, which has only Latin letters and digits."""
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))


def short_digest(name: str) -> str:
    """Return a few characters that keep two names apart in a key that cannot spell them out."""
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:DIGEST_LENGTH]


def name_on_card(name: str) -> str:
    """Return the start of a card's description: the name, if the card's key cannot spell it."""
    return "" if name.isascii() else f"{text(name)} "


def _cell(content: str) -> str:
    # A bar ends the cell even in a code span, unless an odd number of backslashes comes before it.
    return re.sub(r"(\\*)\|", r"\1\1\\|", content)


def _fence(content: str, least: int) -> str:
    """Return a row of backticks that is longer than any row of them in the content."""
    longest = max(map(len, re.findall("`+", content)), default=0)
    return "`" * max(least, longest + 1)
