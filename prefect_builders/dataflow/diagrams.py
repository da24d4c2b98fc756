"""A graph as a tree for the terminal, or as a Mermaid diagram."""

from __future__ import annotations

import re

from prefect_builders.dataflow.graph import Graph


def as_tree(graph: Graph) -> str:
    """Each name under those that it waits for. What follows a name is drawn only once."""
    lines, seen = list[str](), set[str]()
    waiting = [(root, "", "", "") for root in reversed(graph.roots)]
    while waiting:
        name, label, indent, branch = waiting.pop()
        lines.append(f"{indent}{branch}{name}{label}{', see above' * (name in seen)}")
        if name not in seen:
            seen.add(name)
            indent += {"": "", "├── ": "│   ", "└── ": "    "}[branch]
            for position, follower in enumerate(reversed(graph.followers(name))):
                label = f" ({graph.needs[follower][name]})"
                waiting.append((follower, label, indent, "├── " if position else "└── "))
    return "\n".join(" ".join(line.splitlines()) for line in lines)


def as_mermaid(graph: Graph) -> str:
    ids = {name: f"n{number}" for number, name in enumerate(graph.order(), 1)}
    boxes = [f"    {ids[name]}[{_quoted(name)}]" for name in ids]
    arrows = [
        f"    {ids[before]} -->|{_quoted(graph.needs[name][before])}| {ids[name]}"
        for name in ids
        for before in sorted(graph.needs[name], key=list(ids).index)
    ]
    return "\n".join(["flowchart LR", *boxes, *arrows])


def _quoted(text: str) -> str:
    """Text in which nothing is Mermaid, Markdown or HTML."""
    escaped = re.sub(r"[^\w ,.]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"#{ord(m[0])};", text)
    return f'"{escaped}"'
