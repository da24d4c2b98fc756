"""The client for one OpenSearch cluster, and its errors as ours."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

from opensearchpy import OpenSearch, SSLError, TransportError

from prefect_builders.errors import (
    InvalidDocument,
    StoreConfigurationError,
    StoreError,
    StoreUnavailable,
)
from prefect_builders.stores.secrets import Secret, redact, remember, reveal

TIMEOUT_SECONDS = 60
MAX_MESSAGE_LENGTH = 500
_TRANSIENT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


class Throttled(StoreUnavailable):
    """The cluster has answered 429, and so asks to be sent less for a while."""


class Cluster:
    """Makes a client when one is first needed. `index_name` is used only in messages."""

    def __init__(self, url: Secret, options: Mapping[str, Any], index_name: str) -> None:
        self._url = url
        self._options = options
        self._index_name = index_name
        self._client: OpenSearch | None = None
        self._lock = threading.Lock()
        self._address = ""
        remember([url, options])

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster, (self._url, self._options, self._index_name)

    @property
    def address(self) -> str:
        """The cluster's URL, without the login."""
        if not self._address:
            self._address, _ = self._address_and_login()
        return self._address

    def _address_and_login(self) -> tuple[str, dict[str, Any]]:
        """Split the URL, so that the client's log, which quotes it, has no password."""
        url = reveal(self._url)
        remember(url)
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, AttributeError):
            is_valid = False
        if not is_valid or "@" in parts.path + parts.query + parts.fragment:
            raise StoreConfigurationError(
                f"the URL for {self._index_name} is not like https://user:password@host:9200. "
                "Special characters in the password must be percent-encoded."
            )
        _, _, host = parts.netloc.rpartition("@")
        address = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        if parts.username is None:
            return address, {}
        return address, {"http_auth": (unquote(parts.username), unquote(parts.password or ""))}

    @contextmanager
    def using(self) -> Iterator[OpenSearch]:
        """Give the client, and translate the errors of the block."""
        try:
            yield self._connected()
        except SSLError as error:
            raise StoreConfigurationError(f"cannot use {self._index_name}: {error.error}") from None
        except TransportError as error:
            cause = error.info.get("error") if isinstance(error.info, dict) else None
            raise self.error_for(error.status_code, cause or error.error) from None

    def _connected(self) -> OpenSearch:
        with self._lock:
            if self._client is None:
                address, login = self._address_and_login()
                given = reveal(self._options)
                remember(given)
                # The run retries, with pauses, and under an intent.
                options = {"timeout": TIMEOUT_SECONDS, "max_retries": 0} | login | given
                self._client = OpenSearch(address, **options)
            return self._client

    def close(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.close()
                self._client = None

    def error_for(self, status: int | str, cause: Any) -> StoreError:
        """Return our error for a request or an item that has failed.

        `status` is the HTTP status, or text if the server did not reply.
        """
        reason = reason_in(cause)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return Throttled(f"{self._index_name} is overloaded: {reason}")
        if isinstance(status, str) or status in _TRANSIENT or status >= 500:
            return StoreUnavailable(f"{self._index_name} is unavailable: {reason}")
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return InvalidDocument(f"it is too large for a request to {self._index_name}")
        return StoreConfigurationError(f"cannot use {self._index_name}: status {status}, {reason}")


def reason_in(cause: Any) -> str:
    """Return the words of an error that the server has sent, with those of its causes."""
    reasons = []
    while isinstance(cause, dict):
        reasons.append(f"{cause.get('type')}: {cause.get('reason')}")
        cause = cause.get("caused_by")
    if cause:
        reasons.append(str(cause))
    return redact("; ".join(reasons))[:MAX_MESSAGE_LENGTH]
