"""A digest of everything in a builder that decides its results."""
