"""Releases: building new logic beside the live targets, comparing it, and swapping it in or out."""
