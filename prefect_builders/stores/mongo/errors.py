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

UNAUTHORIZED, LOGIN_FAILED, NO_SHARD_KEY, OUTSIDE_STABLE_API, DUPLICATE_KEY = 13, 18, 61, 323, 11000

# A bad query can give any of thousands of codes, so for reads it is these that are listed.
TRANSIENT_CODES = frozenset(
    {6, 7, 89, 133, 202, 279, 317, 384, 9001}  # A host or a connection was lost.
    | {43, 175, 206, 237}  # So was a cursor or a session.
    | {24, 46, 50, 64, 112, 117, 262}  # A timeout or a conflict.
    | {91, 134, 187, 189, 10107, 11600, 11601, 11602, 13435, 13436}  # An election or a shutdown.
    | {63, 150, 249, 13388}  # Data moved between shards.
    | {365, 462, 14031, 16500}  # Overload, a full disk, or Cosmos DB's rate limit.
)
# A write is tried again unless its code blames the document, or the way that things are set up.
DOCUMENT_CODES = frozenset(
    {2, 9, 14, 22, 28, 52, 53, 54, 55, 56, 57}  # A bad value or field name.
    | {66, 121, DUPLICATE_KEY, 11001, 12582}  # A changed `_id`, a validator or a unique index.
    | {15, 10003, 10334, 17280, 17419, 17420}  # Too large or too deep.
    | {
        171,
        201,
        13026,
        13027,
        13067,
        13068,
        16746,
        16755,
        16766,
        16804,
        17261,
        17262,
    }  # No index key.
)
SETUP_CODES = frozenset(
    {UNAUTHORIZED, LOGIN_FAILED, NO_SHARD_KEY, OUTSIDE_STABLE_API}
    | {20, 72, 73, 79, 100, 166, 13297}  # A bad operation, option, name or write concern; a view.
)
SHARDING_REMEDY = "A target can be sharded only on its key, and `update` needs the whole shard key."
UNICODE_REMEDY = (
    "Repair the text, or set unicode_decode_error_handler=replace on the store's client."
)


@contextmanager
def translated(name: str, *, writing: bool = False) -> Iterator[None]:
    """Raise pymongo's errors as those of the store called `name`."""
    try:
        yield
    except (errors.PyMongoError, BSONError) as error:
        with without_context():
            raise _translate(error, name, writing) from None


@contextmanager
def without_context() -> Iterator[None]:
    """Cut a `StoreError` loose from the error that it replaces, which may quote a password."""
    try:
        yield
    except StoreError as error:
        error.__context__ = None
        raise


def _translate(error: Exception, name: str, writing: bool) -> StoreError:
    code, details = getattr(error, "code", None), getattr(error, "details", None)
    if details and isinstance(error, errors.BulkWriteError):
        faults = [*details["writeErrors"], *details["writeConcernErrors"]]
        details = min(faults, key=lambda fault: fault["code"] in DOCUMENT_CODES)
        code, writing = details["code"], True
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
    if code == NO_SHARD_KEY:
        return StoreConfigurationError(f"{name}: {text}. {SHARDING_REMEDY}")
    if writing and code is not None and code not in SETUP_CODES | DOCUMENT_CODES:
        return StoreUnavailable(f"{name}: MongoDB did not confirm a write: {text}")
    closed_meanwhile = isinstance(error, errors.InvalidOperation) and "after close" in text
    if code in TRANSIENT_CODES or closed_meanwhile or getattr(error, "timeout", False):
        return StoreUnavailable(f"{name}: MongoDB was interrupted: {text}")
    if isinstance(error, BSONError):
        remedy = f". {UNICODE_REMEDY}" if "codec can't decode" in text else ""
        return InvalidDocument(f"{name}: {text}{remedy}")
    return StoreConfigurationError(f"{name}: {text}")


@contextmanager
def unless_refused() -> Iterator[None]:
    """Leave the block if the server will not do it, but not if it only cannot at the moment."""
    try:
        yield
    except errors.OperationFailure as error:
        if error.code in TRANSIENT_CODES:
            raise
