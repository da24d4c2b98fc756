"""A file, notebook or spec becomes builders.

`files.load` is the entry point, and `runnables.runnable_of` says what the loaded object runs.
"""
