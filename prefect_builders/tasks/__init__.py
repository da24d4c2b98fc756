"""The Prefect tasks of a build: prechunk, process_item, update_targets and finalize."""
