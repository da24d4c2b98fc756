"""The MongoDB credentials block, and reading the blocks that stores refer to."""

from __future__ import annotations

from typing import Any

from httpx import HTTPError
from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.types import SecretDict
from pydantic import ConfigDict, Field, SecretStr, field_validator

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable


class MongoDBCredentials(Block):
    """Where a MongoDB server is, and how to log in to it.

    A store refers to it with ``credentials=BlockSecret("mongodb-credentials/NAME")``. Fields left
    empty keep the store's own values.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    _block_type_name = "MongoDB Credentials"
    _block_type_slug = "mongodb-credentials"
    _code_example = """```python
from prefect_builders.stores import BlockSecret, MongoStore

store = MongoStore("shop", "items", credentials=BlockSecret("mongodb-credentials/BLOCK_NAME"))
```"""

    uri: SecretStr | None = Field(
        None, title="URI", description="A connection string, in place of host and port."
    )
    host: str | None = Field(None, description="The server's name or address.")
    port: int | None = Field(None, ge=1, le=65_535, description="The server's port.")
    username: str | None = Field(None, description="The user to log in as.")
    password: SecretStr | None = Field(None, description="The user's password.")
    auth_source: str | None = Field(None, description="The database that holds the login.")
    mongoclient_kwargs: SecretDict | None = Field(
        None, title="Client options", description="More arguments for MongoClient, as for TLS."
    )

    @field_validator("host")
    @classmethod
    def _shows_no_login(cls, host: str | None) -> str | None:
        if host and "@" in host:
            raise ValueError("the host is shown in plain text. Give a connection string as uri.")
        return host


def read_block(slug: str) -> Any:
    """A secret block's value, or the fields of a credentials block, as they are now."""
    kind, _, name = slug.partition("/")
    if kind not in ("secret", MongoDBCredentials.get_block_type_slug()):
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
        return {field: data[field] for field in MongoDBCredentials.model_fields if data.get(field)}
    if not (value := data.get("value")):
        raise StoreConfigurationError(f"the block {slug} is empty.")
    return value if isinstance(value, dict) else str(value)  # the UI saves digits as a number
