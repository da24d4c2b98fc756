"""Undeclared reads: the stores that a template's own code reads, which count in its fingerprint."""
