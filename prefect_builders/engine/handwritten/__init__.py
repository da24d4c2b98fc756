"""Runs of a builder that finds its own items."""
