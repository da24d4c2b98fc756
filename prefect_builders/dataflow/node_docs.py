"""The reference of the nodes, from their numpydoc docstrings, as plain text or as Markdown."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import griffe

from prefect_builders.dataflow.node import Node
from prefect_builders.dataflow.type_checks import describe, is_optional

WIDTH = 100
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
    """Everything that the reference says of one node class."""

    name: str
    library: str
    type: str
    description: str
    entries: list[DocumentedName]


def reference(node: type[Node]) -> NodeReference:
    """Describe a node class.

    The code says which entries there are and which are optional. The docstrings of the class and
    of its parents give their types and descriptions.
    """
    entries = [*_parameters(node), *_variables(node, "input"), *_variables(node, "output")]
    tags = node._get_tags()
    description = ""
    sections = _sections(node.__doc__)
    if sections and isinstance(sections[0], griffe.DocstringSectionText):
        description = sections[0].value.strip()
    return NodeReference(node.__name__, str(tags.library), str(tags.type), description, entries)


def _parameters(node: type[Node]) -> Iterator[DocumentedName]:
    documented = _documented(reversed(node.__mro__), "parameter")
    arguments = list(inspect.signature(node.__init__).parameters.values())
    for argument in arguments[2:]:  # The first two are `self` and the node's id.
        kind = "" if argument.annotation is argument.empty else describe(argument.annotation)
        description = ""
        if entry := documented.get(argument.name):
            kind = entry.type
            description = entry.description
        if argument.default is None:
            kind += ", optional"
        elif argument.default is not argument.empty:
            kind += f", default {argument.default!r}"
        yield DocumentedName("parameter", argument.name, kind.removeprefix(", "), description)


def _variables(node: type[Node], role: str) -> Iterator[DocumentedName]:
    declared = node._input_vars if role == "input" else node._output_vars
    documented = _documented(reversed(node.__mro__), role)
    # A variable that the node declares only in `__init__` is known from its own docstring.
    for name in declared | _documented([node], role):
        if name not in documented:
            yield DocumentedName(role, name, describe(declared[name]), "")
            continue
        kind = documented[name].type
        if role == "input" and name in declared and is_optional(declared[name]):
            kind += ", optional"
        yield DocumentedName(role, name, kind, documented[name].description)


def _documented(classes: Iterable[type], role: str) -> dict[str, DocumentedName]:
    """Return the entries that the docstrings list for one role. A later class overrides."""
    found = {}
    for each in classes:
        for entry in _listed(each.__doc__, role):
            name = entry.name.lstrip("*")
            description = " ".join(entry.description.split())
            found[name] = DocumentedName(role, name, str(entry.annotation or ""), description)
    return found


def _listed(docstring: str | None, role: str) -> Iterator[griffe.DocstringParameter]:
    for section in _sections(docstring):
        if isinstance(section, griffe.DocstringSectionParameters) and role == "parameter":
            yield from section.value
        elif isinstance(section, griffe.DocstringSectionAdmonition) and (
            str(section.title).lower() in (role, f"{role}s")
        ):
            # griffe knows no Input or Output section, but their entries look like parameters.
            yield from _listed(f"\nParameters\n----------\n{section.value.contents}", "parameter")


def _sections(docstring: str | None) -> list[griffe.DocstringSection]:
    return griffe.parse_numpy(griffe.Docstring(docstring or ""), warnings=False)


def _by_tags(nodes: Iterable[NodeReference]) -> Iterator[tuple[str, Iterator[NodeReference]]]:
    return groupby(nodes, lambda node: f"{node.library}: {node.type}")


def as_text(nodes: Iterable[NodeReference]) -> str:
    """Lay out the reference for a terminal, with only the first paragraph of each description."""
    lines = []
    for tags, group in _by_tags(nodes):
        lines += [tags, ""]
        for node in group:
            summary, _, _ = node.description.partition("\n\n")
            lines += [f"  {node.name}", _wrap(summary, first=4, rest=4)]
            for entry in node.entries:
                kind = f" ({entry.type})" if entry.type else ""
                text = f"{entry.role:<10}{entry.name}{kind}  {entry.description}"
                lines.append(_wrap(text, first=4, rest=16))
            lines.append("")
    return "\n".join(lines).rstrip()


def _wrap(text: str, first: int, rest: int) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=" " * first, subsequent_indent=" " * rest)


def as_markdown(nodes: Iterable[NodeReference]) -> str:
    """Lay out the reference as a page of the manual."""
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
