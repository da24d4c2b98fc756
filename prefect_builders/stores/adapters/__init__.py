"""Adapters through which the engine uses a plain `Source` or `BaseSink` as it uses a `Store`."""
