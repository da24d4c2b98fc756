"""All that is known about what earlier releases stored, and how to read it as today's format.

Marks and manifest records pass through this package as they are read. Nothing is rewritten on
disk until a run has a reason to write it.
"""
