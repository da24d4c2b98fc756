"""The package's exceptions. A `TerminalError` cannot heal, so it is never retried."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefect_builders.builders.report import Report


class BuildersError(Exception):
    """An error whose message is complete: it names the cause and needs no traceback."""


class TerminalError(BuildersError):
    """Trying again would fail the same way."""


class ConfigurationError(TerminalError, ValueError):
    """The builder, its stores, its input or its options are wrong."""


class StoreError(BuildersError):
    """A store could not do what was asked."""


class StoreUnavailable(StoreError):
    """The database cannot be reached at the moment."""


class StoreConfigurationError(StoreError, ConfigurationError):
    """A store's address, login, file, query or key field is wrong."""


class InvalidDocument(StoreError, TerminalError, ValueError):
    """A document cannot be stored: too large, not encodable, keyless or refused by a validator."""


class WorkerLost(BuildersError):
    """A worker process died, or was killed for passing a deadline."""


class Cancelled(TerminalError):
    """The run was told to stop."""


class BuildFailed(BuildersError):
    """A run ended with failed chunks or too many failed items. Good results were written."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.summary()
