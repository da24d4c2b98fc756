"""The MongoDB credentials block."""

from __future__ import annotations

import re
from typing import Any

from prefect.blocks.core import Block
from prefect.types import SecretDict
from pydantic import ConfigDict, Field, SecretStr, field_validator

# A host has no login and no options, which are where a connection string has its passwords.
_PLAIN_HOST = "^[^@?]*$"


def _optional(
    description: str, *, title: str | None = None, pattern: str = "", **bounds: Any
) -> Any:
    """Return a field that may be left empty, and whose input the UI shows.

    For `str | None` the UI would open a tab called None, which has no input.
    """

    def without_none(schema: dict[str, Any]) -> None:
        value_schema, _none_schema = schema.pop("anyOf")
        schema.update(value_schema)
        if pattern:
            schema["pattern"] = pattern
        del schema["default"]

    return Field(
        None, title=title, description=description, json_schema_extra=without_none, **bounds
    )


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

    uri: SecretStr | None = _optional(
        "A connection string such as mongodb://..., in place of host and port. It is kept hidden.",
        title="URI",
    )
    host: str | None = _optional(
        "The server's name or address, such as db.example.com. A connection string goes in URI.",
        pattern=_PLAIN_HOST,
    )
    port: int | None = _optional("The server's port.", ge=1, le=65_535)
    username: str | None = _optional("The user to log in as.")
    password: SecretStr | None = _optional("The user's password.")
    auth_source: str | None = _optional("The database that holds the login.")
    mongoclient_kwargs: SecretDict | None = _optional(
        'More arguments for MongoClient, in JSON, such as {"tls": true}.', title="Client options"
    )

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Have the server mask the host too. The default UI saves it without any check."""
        schema = super().model_json_schema(*args, **kwargs)
        return schema | {"secret_fields": [*schema["secret_fields"], "host"]}

    @field_validator("host")
    @classmethod
    def _has_no_login(cls, host: str | None) -> str | None:
        if host and not re.match(_PLAIN_HOST, host):
            raise ValueError("the host is a name or an address. Give a connection string as uri.")
        return host
