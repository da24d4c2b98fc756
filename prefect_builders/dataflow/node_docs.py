"""What the nodes' numpydoc docstrings say, for the terminal and for the reference page."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from prefect_builders.dataflow.node import Node
from prefect_builders.dataflow.type_checks import describe

WIDTH = 100
_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\s*$", re.MULTILINE)
_DOCSTRING_ENTRY = re.compile(r"^(\S[^:\n]*?)(?: *: *(.*))?$((?:\n +.*|\n$)*)", re.MULTILINE)
_PREFACE = """\
# Nodes

`prefect-builders nodes --markdown` writes this page from the nodes' docstrings. Import any node
from `prefect_builders.dataflow`. Each takes its id first. [Dataflows](dataflows.md) has examples.
"""


@dataclass(frozen=True)
class DocumentedName:
    """A parameter, an input or an output."""

    role: str
    name: str
    type: str
    description: str


@dataclass(frozen=True)
class NodeReference:
    name: str
    library: str
    type: str
    description: str
    entries: list[DocumentedName]


def reference(node: type[Node]) -> NodeReference:
    """The code says which entries there are. The docstrings, its parents' too, describe them."""
    written: dict[tuple[str, str], tuple[str, str]] = {}
    for base in reversed(node.__mro__):
        written |= _entries(base)
    arguments = list(inspect.signature(node.__init__).parameters.values())[2:]  # after the id
    entries = []
    for argument in arguments:
        hinted = "" if argument.annotation is argument.empty else describe(argument.annotation)
        kind, words = written.get(("parameter", argument.name), (hinted, ""))
        if not (argument.default is None or argument.default is argument.empty):
            kind += f", default {argument.default!r}"
        entries.append(DocumentedName("parameter", argument.name, kind, words))
    for role, variables in (("input", node._input_vars), ("output", node._output_vars)):
        own = [name for found, name in _entries(node) if found == role]
        for name in dict.fromkeys([*variables, *own]):
            undocumented = describe(variables.get(name)), ""
            entries.append(DocumentedName(role, name, *written.get((role, name), undocumented)))
    tags, description = node._get_tags(), _sections(node)[0]
    return NodeReference(node.__name__, str(tags.library), str(tags.type), description, entries)


def _sections(kind: type) -> tuple[str, dict[str, str]]:
    description, *rest = _HEADING.split(inspect.cleandoc(vars(kind).get("__doc__") or ""))
    return description.strip(), dict(zip(rest[::2], rest[1::2], strict=True))


def _entries(kind: type) -> dict[tuple[str, str], tuple[str, str]]:
    return {
        (heading.lower().removesuffix("s"), name.strip(" *")): (type_, " ".join(words.split()))
        for heading, body in _sections(kind)[1].items()
        for names, type_, words in _DOCSTRING_ENTRY.findall(body)
        for name in names.split(",")
    }


def _by_tags(nodes: Iterable[NodeReference]) -> Iterator[tuple[str, Iterator[NodeReference]]]:
    return groupby(nodes, lambda node: f"{node.library}: {node.type}")


def as_text(nodes: Iterable[NodeReference]) -> str:
    lines = []
    for tags, group in _by_tags(nodes):
        lines += [tags, ""]
        for node in group:
            lines += [f"  {node.name}", _wrap(node.description.partition("\n\n")[0], 4, 4)]
            for entry in node.entries:
                kind = f" ({entry.type})" if entry.type else ""
                lines.append(
                    _wrap(f"{entry.role:<10}{entry.name}{kind}  {entry.description}", 4, 16)
                )
            lines.append("")
    return "\n".join(lines).rstrip()


def _wrap(text: str, first: int, rest: int) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=" " * first, subsequent_indent=" " * rest)


def as_markdown(nodes: Iterable[NodeReference]) -> str:
    lines = [_PREFACE]
    for tags, group in _by_tags(nodes):
        lines += [f"## {tags}", ""]
        for node in group:
            lines += [f"### {node.name}", "", node.description, ""]
            lines += ["| | name | type | description |", "|---|---|---|---|"]
            for entry in node.entries:
                cells = (entry.role, f"`{entry.name}`", entry.type, entry.description)
                lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
            lines.append("")
    return "\n".join(lines).rstrip()
