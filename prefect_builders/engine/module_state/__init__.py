"""What a builder's code finds in its modules, packed so that a worker finds the same.

A worker is a new interpreter. It imports a package afresh, and so lacks what the builders' file
did to that: `config.RATE = 3`, or the import of a plugin that registers itself. Of a file that is
copied to it instead, it gets only the variables that the functions name. The fingerprint's walk
knows every variable that the code uses, so it says what else may have to travel.
"""

from prefect_builders.engine.module_state.packing import with_module_state

__all__ = ["with_module_state"]
