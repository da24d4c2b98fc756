"""Making sure that a worker runs the code, and has the values, that the run was planned with.

A worker is a new interpreter. Code that is pickled for it is the run's own, but it imports packages
afresh. Their files may have changed by then, and the import lacks whatever the program did
afterwards, such as `config.RATE = 3`. So the run's process lists every *part* of those modules that
the builder reaches: each variable, function, class and attribute. The worker compares its own parts
with the list, which is called its *proof*. A value that differs is replaced with the run's.
Anything else that differs stops the run.

    packing.py       wraps the builder for pickling, in the run's process
    listing.py       lists the parts, and assignments.py finds those that the program may change
    parts.py         finds and digests one part, in the same way on both sides
    arrival.py       unwraps the builder, in the worker
    proof.py         compares the parts, and takes on the run's values
    surroundings.py  compares libraries, tracked files and environment variables
"""

from prefect_builders.engine.module_state.packing import with_module_state
from prefect_builders.engine.module_state.proof import differs_between_loads
from prefect_builders.engine.module_state.surroundings import prove_late_imports

__all__ = ["differs_between_loads", "prove_late_imports", "with_module_state"]
