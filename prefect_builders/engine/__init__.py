"""Runs and their chunks: planning, processing and writing, wherever they take place."""
