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

MAX_MESSAGE_LENGTH = 500
UNAUTHORIZED = 13
LOGIN_FAILED = 18
NO_SHARD_KEY = 61
OUTSIDE_STABLE_API = 323
DUPLICATE_KEY = 11000
ATLAS_REFUSAL = 8000
"""Atlas's shared tiers give this one code for a wrong login, a missing privilege and a quota."""

# A bad query can give any of thousands of codes, so for reads it is the transient ones that are
# listed. The names are those of the categories in the server's `error_codes.yml`.
_TRANSIENT_BY_CATEGORY = {
    "NetworkError": {6, 7, 89, 317, 384, 9001},
    "NotPrimaryError": {189, 10107, 11602, 13435, 13436},
    "ShutdownError": {91, 11600},
    "CancellationError": {90, 310, 355, 46841},
    "ExceededTimeLimitError": {50, 202, 262, 290, 407},
    "Interruption": {24, 237, 279, 281, 282, 453, 11601, 91331, 10045600},
    "SystemOverloadedError": {433, 449, 450, 462},
    "SnapshotError": {239, 246, 250, 272},
    "StaleShardVersionError": {63, 150, 249, 13388},
    "the rest of RetriableError": {134, 358, 402, 406, 412, 50915},
    "none: a lost cursor or session": {43, 175, 206},
    "none: a conflict, or no member to answer": {46, 64, 112, 117, 133, 187},
    "none: a busy cache, a full disk, Cosmos DB's rate limit": {365, 14031, 16500},
}
TRANSIENT_CODES = frozenset[int]().union(*_TRANSIENT_BY_CATEGORY.values())
# With a label, the server says the same of any error, even one whose code is newer than that list.
TRANSIENT_LABELS = (
    "RetryableError",
    "RetryableWriteError",
    "ResumableChangeStreamError",
    "SystemOverloadedError",
    "TransientTransactionError",
)
# A write is tried again unless its code blames the document, or the way that things are set up.
DOCUMENT_CODES = frozenset(
    {2, 9, 14, 22, 28, 52, 53, 54, 55, 56, 57}  # A bad value or field name.
    | {66, 121, DUPLICATE_KEY, 11001, 12582}  # A changed `_id`, a validator or a unique index.
    | {15, 10003, 10334, 17280, 17419, 17420}  # Too large or too deep.
    # A value from which an index cannot make its key.
    | {171, 201, 13026, 13027, 13067, 13068, 16746, 16755, 16766, 16804, 17261, 17262}
)
SETUP_CODES = frozenset(
    {UNAUTHORIZED, LOGIN_FAILED, NO_SHARD_KEY, OUTSIDE_STABLE_API, ATLAS_REFUSAL}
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


def is_transient(error: Exception) -> bool:
    """Say whether the same request may succeed later, going by the error's code and labels."""
    if not isinstance(error, errors.PyMongoError):
        return False
    if error.timeout or any(map(error.has_error_label, TRANSIENT_LABELS)):
        return True
    return isinstance(error, errors.OperationFailure) and error.code in TRANSIENT_CODES


def raise_if_transient(error: errors.OperationFailure) -> None:
    """Raise a passing fault, so that a caller does not take it for a lasting refusal."""
    if is_transient(error):
        raise error


def _message(error: Exception, details: object) -> str:
    """Return the server's own words, without passwords and pymongo's list of its settings."""
    said = details.get("errmsg") if isinstance(details, dict) else None
    text, *_ = re.split(r" \(configured timeouts|, Timeout: ", said or str(error))
    return redact(text)[:MAX_MESSAGE_LENGTH]


def _translate(error: Exception, name: str, writing: bool) -> StoreError:
    if isinstance(error, errors.EncryptionError) and isinstance(error.cause, errors.PyMongoError):
        error = error.cause  # The key vault is a collection too, and fails in the same ways.
    code = getattr(error, "code", None)
    details = getattr(error, "details", None)
    if details and isinstance(error, errors.BulkWriteError):
        faults = [*details["writeErrors"], *details["writeConcernErrors"]]
        # A fault of the server or of the setup matters more than that of one document.
        general = [fault for fault in faults if fault["code"] not in DOCUMENT_CODES]
        details = (general or faults)[0]
        code = details["code"]
        writing = True
    text = _message(error, details)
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
    if code in TRANSIENT_CODES or is_transient(error) or closed_meanwhile:
        return StoreUnavailable(f"{name}: MongoDB was interrupted: {text}")
    if isinstance(error, BSONError):
        remedy = f". {UNICODE_REMEDY}" if "codec can't decode" in text else ""
        return InvalidDocument(f"{name}: {text}{remedy}")
    return StoreConfigurationError(f"{name}: {text}")


@contextmanager
def unless_refused() -> Iterator[None]:
    """Leave the block quietly if the server refuses for good. A passing fault is still raised."""
    try:
        yield
    except errors.OperationFailure as error:
        raise_if_transient(error)
