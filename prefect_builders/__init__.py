"""Incremental, parallel builders for document stores, run as Prefect flows."""
