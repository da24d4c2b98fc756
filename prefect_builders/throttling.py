"""Recognising the errors by which client libraries report that a service says to wait.

An error is known by the status or the code that it carries, so no library is imported.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from prefect_builders.errors import RetryLater

_AWS_THROTTLING_CODES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
    }
)
_NO_CREDIT = "insufficient_quota"
"""OpenAI sends this code with status 429 when an account has no credit. Waiting cannot help."""


def pause_asked_by(error: object) -> RetryLater | None:
    """Return the pause that an error asks for, or None if it is any other error or value."""
    if isinstance(error, RetryLater):
        return error
    if isinstance(error, ExceptionGroup):
        return _pause_of_group(error)
    if not isinstance(error, Exception):
        return None
    headers = None
    with suppress(Exception):  # The attributes of a foreign error may be properties that raise.
        headers = _headers_if_throttled(error)
    if headers is None:
        return None
    pause = RetryLater(_retry_after(headers))
    pause.__cause__ = error
    return pause


def _pause_of_group(group: ExceptionGroup[Exception]) -> RetryLater | None:
    """Return the pause that a group of errors asks for, or None.

    A task group asks for the longest pause of its errors, if each of them asks for one.
    """
    pauses = []
    for error in group.exceptions:
        pause = pause_asked_by(error)
        if pause is None:
            return None
        pauses.append(pause)
    return max(pauses, key=lambda pause: pause.seconds)


def _headers_if_throttled(error: Exception) -> dict[str, str] | None:
    """Return the response's headers, with names in lower case, if the service has throttled."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, Mapping):  # This is botocore's parsed response.
        metadata = response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode")
        if response.get("Error", {}).get("Code") in _AWS_THROTTLING_CODES:
            status = HTTPStatus.TOO_MANY_REQUESTS
        headers = metadata.get("HTTPHeaders")
    elif hasattr(response, "status_code"):  # These are httpx, requests, openai and anthropic.
        status = response.status_code
        headers = getattr(response, "headers", None)
    else:  # These are aiohttp and urllib.
        status = getattr(error, "status", None)
        headers = getattr(error, "headers", None)
    if status != HTTPStatus.TOO_MANY_REQUESTS or vars(error).get("code") == _NO_CREDIT:
        return None
    return {name.lower(): value for name, value in (headers or {}).items()}


def _retry_after(headers: Mapping[str, str]) -> float | str | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    return headers.get("retry-after")
