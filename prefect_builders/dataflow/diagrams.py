"""A graph as a tree for the terminal, or as a Mermaid diagram."""

from __future__ import annotations

import re

from prefect_builders.dataflow.graph import Graph

# Markdown reads an underscore as emphasis, unless it stands between two letters or digits.
_MARKUP = re.compile(r"[^\w ,.]|(?<![^\W_])_|_(?![^\W_])")
_INDENT_BELOW = {"": "", "├── ": "│   ", "└── ": "    "}


def as_tree(graph: Graph) -> str:
    """Draw each name under the names that it waits for. A name's followers are drawn only once."""
    lines = []
    seen = set()
    # A stack takes the place of recursion, which a long chain of nodes would exhaust.
    waiting = [(root, "", "", "") for root in reversed(graph.roots)]
    while waiting:
        name, label, indent, branch = waiting.pop()
        line = f"{indent}{branch}{name}{label}"
        if name in seen:
            lines.append(f"{line}, see above")
            continue
        lines.append(line)
        seen.add(name)
        indent += _INDENT_BELOW[branch]
        followers = graph.followers(name)
        for follower in reversed(followers):
            label = f" ({graph.needs[follower][name]})"
            branch = "└── " if follower == followers[-1] else "├── "
            waiting.append((follower, label, indent, branch))
    return "\n".join(" ".join(line.splitlines()) for line in lines)


def as_mermaid(graph: Graph) -> str:
    """Draw the graph as a Mermaid flowchart, with the reason for each link on its arrow."""
    ids = {name: f"n{number}" for number, name in enumerate(graph.order(), 1)}
    boxes = [f"    {ids[name]}[{_quoted(name)}]" for name in ids]
    arrows = [
        f"    {ids[before]} -->|{_quoted(graph.needs[name][before])}| {ids[name]}"
        for name in ids
        for before in sorted(graph.needs[name], key=list(ids).index)
    ]
    return "\n".join(["flowchart LR", *boxes, *arrows])


def _quoted(text: str) -> str:
    """Quote text so that nothing in it is read as Mermaid, Markdown or HTML."""
    escaped = _MARKUP.sub(lambda found: f"#{ord(found.group())};", text)
    return f'"{escaped}"'
