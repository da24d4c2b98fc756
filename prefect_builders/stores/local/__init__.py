"""The stores that need no server: a SQLite file, memory and JSON files."""
