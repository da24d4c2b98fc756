"""References to passwords, and keeping passwords out of text."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol, Self
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.blocks import read_block

MASK = "********"
SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|secret_\w*key|api_?key|token)$", re.IGNORECASE
)
_TEXT_TOKEN = re.compile(r"(?<!api)(?<!api_)(?<!auth_)(?<!access_)token$", re.IGNORECASE)
_WORD = re.compile(r".{1,5}|\W*(?:[^\W\d_][^\W\d_A-Z]{0,19}|[A-Z]{1,12})\W*", re.DOTALL)
URI_LOGIN = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")
URI_OPTION = re.compile(r"((?:password|secret|token)(?:=|:|%3A))([^&,;\s]+)", re.IGNORECASE)
_OPEN_LOGIN = re.compile(r"://[^/@:\[]*:(?!\d+\b)[^@]*$")  # A colon with no port or @ after it.

_seen: set[str] = set()


@dataclass(frozen=True)
class Reference:
    """The place where a secret is kept. The secret is read each time a connection is made."""

    def resolve(self) -> Any:
        raise NotImplementedError

    def as_dict(self) -> dict[str, Any]:
        return {"@module": "prefect_builders.stores", "@class": type(self).__name__, **asdict(self)}

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        return cls(**{name: value for name, value in d.items() if not name.startswith("@")})


@dataclass(frozen=True)
class EnvSecret(Reference):
    """A password or URI kept in an environment variable of the process that connects.

    Parameters
    ----------
    variable
        The variable's name.
    """

    variable: str

    def resolve(self) -> str:
        if not (value := os.environ.get(self.variable)):
            raise StoreConfigurationError(
                f"the environment variable {self.variable} is not set. Set it where the build runs."
            )
        return value


@dataclass(frozen=True)
class BlockSecret(Reference):
    """A password, a URI or a whole login kept in a Prefect block.

    Parameters
    ----------
    slug
        ``"secret/NAME"`` or ``"mongodb-credentials/NAME"``.
    """

    slug: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+/[\w-]+", self.slug):
            # The value is not shown: it may be the password itself, given by mistake.
            raise StoreConfigurationError(
                "BlockSecret takes a block's type and name, such as 'secret/mongo-password'"
            )

    def resolve(self) -> Any:
        return read_block(self.slug)


class HasSecretValue(Protocol):
    """An object that hides a secret, as pydantic's `SecretStr` does."""

    def get_secret_value(self) -> str: ...


Secret = str | Reference | HasSecretValue


def reveal(value: Any) -> Any:
    """Return the value with each reference and `SecretStr` in it replaced by its secret."""
    if isinstance(value, Reference):
        value = value.resolve()
    if isinstance(value, Mapping):
        return {name: reveal(item) for name, item in value.items()}
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def is_word(name: str, value: Any) -> bool:
    """Return whether a "token" is a word of a text, such as "<pad>", and gives no access."""
    return bool(_TEXT_TOKEN.search(name) and isinstance(value, str) and _WORD.fullmatch(value))


def remember(value: Any, name: str = "") -> None:
    """Note the passwords in an argument called `name`, so that `redact` masks them."""
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
        name = name if isinstance(value, str) and "://" in value else "secret"
    if isinstance(value, Mapping):
        for inner, item in value.items():
            remember(item, str(inner))
    elif isinstance(value, list | tuple):
        for item in value:
            remember(item, name)
    elif isinstance(value, str):
        is_password = SECRET_NAME.search(name) and not is_word(name, value)
        passwords = [value] if is_password else _passwords_in(value)
        for password in passwords:
            _seen.update(_spellings(password))


def _spellings(password: str) -> set[str]:
    """Return the forms that a password may take in a URI or in an error's message."""
    encoded = {quote(password, safe=""), quote_plus(password)}
    decoded = {unquote(password), unquote_plus(password)}
    escaped = repr(password)[1:-1]
    return {password, escaped, *encoded, *decoded}


def conceal(value: Any, name: str = "") -> Any:
    """Return an argument called `name` with its passwords masked. References stay as they are."""
    if hasattr(value, "get_secret_value"):
        text = value.get_secret_value()
        return conceal(text, name) if "://" in text else MASK
    if isinstance(value, Mapping):
        return {inner: conceal(item, str(inner)) for inner, item in value.items()}
    if isinstance(value, list | tuple):
        return [conceal(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if SECRET_NAME.search(name):
        return MASK
    if "://" not in value:
        return value
    start, password, end = split_password(value)
    return URI_OPTION.sub(rf"\1{MASK}", start + (MASK if password else "") + end)


def redact(text: str) -> str:
    """Mask every password that this process has seen, and any password in a URI."""
    for password in sorted(_seen.copy(), key=len, reverse=True):
        if password.strip("* "):
            text = text.replace(password, MASK)
    return URI_LOGIN.sub(rf"\1{MASK}@", text)


def split_password(uri: str) -> tuple[str, str, str]:
    """Split a URI into the part before its password, the password, and the rest.

    The password is found even if its special characters are not percent-encoded.
    """
    address = re.split(r"\?(?=\w+=)", uri)[0]
    if _OPEN_LOGIN.search(address):  # Then that question mark is in the password.
        address = uri
    colon = address.find(":", address.find("://") + len("://"))
    at = address.rfind("@")
    if not 0 <= colon < at:
        return uri, "", ""
    return uri[: colon + 1], uri[colon + 1 : at], uri[at:]


def _passwords_in(text: str) -> list[str]:
    if "://" not in text:
        return []
    _, password, _ = split_password(text)
    in_options = [value for _, value in URI_OPTION.findall(text)]
    return [password, *in_options]
