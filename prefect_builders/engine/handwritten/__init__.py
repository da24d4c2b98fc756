"""Runs of a builder that finds its own items, whether ours or maggma's."""
