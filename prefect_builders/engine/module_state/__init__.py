"""Seeing to it that a worker runs the code, and has the values, that the run was planned with.

A worker is a new interpreter. What is copied to it is right by construction, but a package it
imports afresh. The files may have changed by then, and the import lacks what the builders' file
did afterwards, such as `config.RATE = 3`. So the run's process lists every part of those modules
that the builder reaches, and the worker compares its own. A value that differs is replaced with
the run's. Anything else that differs stops the run.
"""

from prefect_builders.engine.module_state.packing import with_module_state
from prefect_builders.engine.module_state.proof import differs_between_loads
from prefect_builders.engine.module_state.surroundings import prove_late_imports

__all__ = ["differs_between_loads", "prove_late_imports", "with_module_state"]
