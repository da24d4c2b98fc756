"""`prefect-builders nodes`."""

from __future__ import annotations

from prefect_builders.cli import arguments, terminal
from prefect_builders.dataflow.libraries import installed_nodes
from prefect_builders.dataflow.node_docs import as_markdown, as_text, reference
from prefect_builders.errors import ConfigurationError


def nodes(
    word: str | None = None, /, *, markdown: bool = False, as_json: arguments.AsJson = False
) -> None:
    """List the dataflow nodes by tag, with their parameters, inputs and outputs.

    Parameters
    ----------
    word
        List only the nodes with this tag, or the node with this name.
    markdown
        Print a reference page.
    """
    with terminal.output_to_stderr(True):
        classes, problems = installed_nodes()
    for problem in problems:
        terminal.note(problem)
    listed = list(map(reference, classes))
    if word:
        tags = sorted({tag for node in listed for tag in (node.library, node.type)})
        listed = [
            node
            for node in listed
            if word.lower() in (node.name.lower(), node.library.lower(), node.type.lower())
        ]
        if not listed:
            raise ConfigurationError(f"{word!r} is no node or tag (the tags: {', '.join(tags)}).")
    if as_json:
        terminal.say_json(listed)
    elif markdown:
        terminal.say(as_markdown(listed))
    else:
        terminal.say(as_text(listed))
