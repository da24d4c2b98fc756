"""The package's exceptions. A `TerminalError` cannot heal, so it is never retried."""

import math
import time
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

RETRY_LATER_SECONDS = 1.0


class BuildersError(Exception):
    """An error whose message is complete: it names the cause and needs no traceback."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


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


class FileReplaced(StoreConfigurationError):
    """Another file has taken the place of a SQLite file that was open."""


class InvalidDocument(StoreError, TerminalError, ValueError):
    """A document cannot be stored: too large, not encodable, keyless or refused by a validator."""


class CodeError(BuildersError):
    """The user's code raised. The message holds its traceback, with passwords masked."""


class WorkerLost(BuildersError):
    """A worker process died, or was killed for passing a deadline.

    `position` and `label` name the item that it was working on, if there was one.
    """

    def __init__(self, reason: str, position: int | None = None, label: str = "") -> None:
        super().__init__(reason)
        self.position = position
        self.label = label


class NotPortable(ConfigurationError):
    """An object cannot be sent to another process."""


class HeldBack(TerminalError):
    """A source has failed a check of the builder that writes it."""


class Superseded(TerminalError):
    """The code that a watch has loaded is out of date, so the watch ends."""


class OtherFingerprint(Superseded, ConfigurationError):
    """A worker has other code, libraries or environment than its run began with."""


class Cancelled(TerminalError):
    """The run was told to stop."""


class RetryLater(Exception):
    """Raise it in a template's function when a service says to wait, as with status 429.

    All the run's workers pause, and then the call is made again. That uses up no retry.

    Parameters
    ----------
    seconds : float or str, optional
        How long to pause: a number, or the text of a `Retry-After` header. It is one second if
        that is missing or cannot be read.
    """

    def __init__(self, seconds: float | str | None = None) -> None:
        self.seconds = max(0.0, _seconds_to_wait(seconds))
        super().__init__(self.seconds)


def _seconds_to_wait(retry_after: float | str | None) -> float:
    if retry_after is None:
        return RETRY_LATER_SECONDS
    with suppress(ValueError):
        seconds = float(retry_after)
        return RETRY_LATER_SECONDS if math.isnan(seconds) else seconds
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(str(retry_after))
        # HTTP's dates are in UTC, also in the form that has no zone.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    return RETRY_LATER_SECONDS
