"""The optional packages that a library of nodes needs."""

from importlib.util import find_spec

from prefect_builders.errors import ConfigurationError


class MissingLibrary(ConfigurationError, ImportError):
    """A library of nodes needs a package that is not installed."""


def require(extra: str, *packages: str) -> None:
    """Raise `MissingLibrary`, with the command that installs the extra, if a package is absent."""
    if missing := [package for package in packages if not find_spec(package)]:
        raise MissingLibrary(
            f"the {extra} nodes need {' and '.join(missing)}. "
            f"Install them with: pip install 'prefect-builders[{extra}]'"
        )
