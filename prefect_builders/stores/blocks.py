"""Reading the Prefect blocks that a `BlockSecret` refers to."""

from typing import Any

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable

LOGIN_FIELDS = ("uri", "host", "port", "username", "password", "auth_source", "mongoclient_kwargs")


def read_block(slug: str) -> Any:
    """Return a secret block's current value, or the fields of a credentials block."""
    # These are imported late, as Prefect takes seconds to import and most stores never need it.
    from httpx import HTTPError
    from prefect.client.orchestration import get_client
    from prefect.exceptions import ObjectNotFound

    kind, _, name = slug.partition("/")
    if kind not in ("secret", "mongodb-credentials"):
        raise StoreConfigurationError(
            f"a store cannot use a {kind} block. Name a secret or a mongodb-credentials block."
        )
    try:
        with get_client(sync_client=True) as client:
            data = client.read_block_document_by_name(name, kind).data
    except ObjectNotFound:
        raise StoreConfigurationError(
            f"Prefect has no block {slug}. Create it on the Blocks page, or check PREFECT_API_URL."
        ) from None
    except HTTPError as error:
        raise StoreUnavailable(f"cannot read the block {slug} from Prefect: {error}") from None
    except ValueError as error:  # no API is set, and no temporary server is allowed
        raise StoreConfigurationError(f"cannot read the block {slug}: {error}") from None
    if kind != "secret":
        return {field: data[field] for field in LOGIN_FIELDS if data.get(field)}
    value = data.get("value")
    if not value:
        raise StoreConfigurationError(f"the block {slug} is empty.")
    return value if isinstance(value, dict) else str(value)  # the UI saves digits as a number
