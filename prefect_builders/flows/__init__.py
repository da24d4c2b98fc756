"""A builder, pipeline, dataflow or chain as a Prefect flow."""
