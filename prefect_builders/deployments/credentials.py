"""The MongoDB credentials block."""

from __future__ import annotations

from prefect.blocks.core import Block
from prefect.types import SecretDict
from pydantic import ConfigDict, Field, SecretStr, field_validator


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
