"""A builder, pipeline, dataflow or chain as a Prefect flow.

Start at `builder.py`, which has the flow of one builder. `as_flow.py` picks the flow for any loaded
object, and `form.py` gives a flow its parameters. `summary.py`, `status_page.py` and `events.py`
tell Prefect how a run went.
"""
