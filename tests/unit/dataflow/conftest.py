import pytest


@pytest.fixture
def executed():
    """Executes one node on the given inputs, and returns it."""

    def execute(node, **inputs):
        vars(node).update(inputs)
        node.execute()
        return node

    return execute
