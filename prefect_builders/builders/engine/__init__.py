"""Planning, processing and writing, for `run()`, the flow and Dask alike.

A `Run` hands out `Chunk`s, records their outcomes and finalizes. There is one kind of run for
templates, and one for hand-written builders.
"""

from prefect_builders.builders.engine.chunk import Chunk, Outcome
from prefect_builders.builders.engine.entry import in_stages, run_serially, start
from prefect_builders.builders.engine.run import Run, Setting

__all__ = ["Chunk", "Outcome", "Run", "Setting", "in_stages", "run_serially", "start"]
