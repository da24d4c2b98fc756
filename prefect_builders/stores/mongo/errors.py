"""pymongo's errors as ours: transient or terminal, and without passwords."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from bson.errors import BSONError
from pymongo import errors

from prefect_builders.errors import (
    InvalidDocument,
    StoreConfigurationError,
    StoreError,
    StoreUnavailable,
)
from prefect_builders.stores.secrets import redact

UNAUTHORIZED, LOGIN_FAILED, DUPLICATE_KEY = 13, 18, 11000
# Lost hosts, cursors and sessions; timeouts; elections; shutdowns; conflicts; a full disk.
TRANSIENT_CODES = frozenset(
    {6, 7, 24, 43, 46, 50, 64, 89, 91, 112, 133, 134, 175, 189, 206, 237, 262, 462}
    | {9001, 10107, 11600, 11601, 11602, 13435, 13436, 14031}
)


@contextmanager
def translated(name: str) -> Iterator[None]:
    """Raise pymongo's errors as those of the store called `name`."""
    try:
        yield
    except (errors.PyMongoError, BSONError) as error:
        with without_context():
            raise _translate(error, name) from None


@contextmanager
def without_context() -> Iterator[None]:
    """Cut a `StoreError` loose from the error that it replaces, which may quote a password."""
    try:
        yield
    except StoreError as error:
        error.__context__ = None
        raise


def _translate(error: Exception, name: str) -> StoreError:
    code, details = getattr(error, "code", None), getattr(error, "details", None)
    said = details.get("errmsg") if isinstance(details, dict) else None
    text = redact(re.split(r" \(configured timeouts|, Timeout: ", said or str(error))[0])[:500]
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return StoreConfigurationError(f"{name}: MongoDB's certificate is not trusted: {text}")
    if isinstance(error, errors.ConnectionFailure):
        return StoreUnavailable(f"{name}: cannot reach MongoDB: {text}")
    if code == LOGIN_FAILED:
        return StoreConfigurationError(
            f"{name}: MongoDB refused the login. Check username, password and auth_source."
        )
    if code == UNAUTHORIZED:
        # The server goes on to quote the whole command, with its documents.
        text = text.split(" { ")[0]
        return StoreConfigurationError(f"{name}: MongoDB needs a login that may do this: {text}")
    closed_meanwhile = isinstance(error, errors.InvalidOperation) and "after close" in text
    if code in TRANSIENT_CODES or closed_meanwhile or getattr(error, "timeout", False):
        return StoreUnavailable(f"{name}: MongoDB was interrupted: {text}")
    if isinstance(error, BSONError):
        return InvalidDocument(f"{name}: {text}")
    return StoreConfigurationError(f"{name}: {text}")
