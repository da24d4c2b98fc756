"""Builders that need only a function, and the bookkeeping that keeps their targets exact."""
