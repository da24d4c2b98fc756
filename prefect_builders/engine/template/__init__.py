"""Runs of a template, whose stale items are planned and split into chunks."""
