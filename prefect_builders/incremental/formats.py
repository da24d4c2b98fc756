"""Refusing a stored record whose format is newer than this version of the package can read."""

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.values import Document


def checked(entry: Document, what: str, known: int) -> Document:
    """Return the entry. Raise `ConfigurationError` if its `format` is newer than `known`."""
    if entry["format"] > known:
        raise ConfigurationError(
            f"{what} has format {entry['format']}, but this release reads format {known}. "
            "Upgrade prefect-builders."
        )
    return entry
