"""Making sure that a worker runs the code, and has the values, that the run was planned with.

A worker is a new interpreter. Some of the user's modules are *copied*: their code is pickled with
the builder, so the worker has exactly the run's code. The worker *imports* the other modules for
itself, and may get something different. A file may have been edited since the run's process
imported it, and a new import lacks whatever the program did afterwards, such as `config.RATE = 3`.

So the run's process lists every *part* of the imported modules that the builder reaches: each
variable, function, class and attribute. The worker compares its own parts with the list, and this
comparison is called the worker's *proof*. If a value differs, the worker normally replaces it with
a copy of the run's value. If code differs, the run stops.

    packing.py       wraps the builder for pickling, in the run's process
    listing.py       lists the parts, in the run's process
    assignments.py   finds the names that the program may change after an import
    parts.py         finds and digests one part, in the same way on both sides
    arrival.py       unwraps the builder, in the worker
    proof.py         compares the parts, and gives the worker the run's values
    surroundings.py  compares libraries, tracked files and environment variables
"""

from prefect_builders.engine.module_state.packing import with_module_state
from prefect_builders.engine.module_state.proof import differs_between_loads
from prefect_builders.engine.module_state.surroundings import prove_late_imports

__all__ = ["differs_between_loads", "prove_late_imports", "with_module_state"]
