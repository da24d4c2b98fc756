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
    """Says where a secret is kept. It is read each time a connection is made."""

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
    """Such as pydantic's `SecretStr`."""

    def get_secret_value(self) -> str: ...


Secret = str | Reference | HasSecretValue


def reveal(value: Any) -> Any:
    """`value` with each reference and `SecretStr` in it replaced by what it stands for."""
    if isinstance(value, Reference):
        value = value.resolve()
    if isinstance(value, Mapping):
        return {name: reveal(item) for name, item in value.items()}
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def is_word(name: str, value: Any) -> bool:
    """Whether a "token" is one of a text, such as "a" or "<pad>", and not one that gives access."""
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
        named = SECRET_NAME.search(name) and not is_word(name, value)
        for password in [value] if named else _passwords_in(value):
            spellings = (str, quote_plus, unquote, unquote_plus, lambda text: quote(text, safe=""))
            _seen.update(spell(password) for spell in spellings)
            _seen.add(repr(password)[1:-1])


def conceal(value: Any, name: str = "") -> Any:
    """An argument called `name` as it may be shown: references stay, passwords are masked."""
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
    """What comes before a URI's password, the password (even if badly quoted), and the rest."""
    address = re.split(r"\?(?=\w+=)", uri)[0]
    if _OPEN_LOGIN.search(address):  # Then that question mark is in the password.
        address = uri
    colon, at = address.find(":", address.find("://") + 3), address.rfind("@")
    if not 0 <= colon < at:
        return uri, "", ""
    return uri[: colon + 1], uri[colon + 1 : at], uri[at:]


def _passwords_in(text: str) -> list[str]:
    if "://" not in text:
        return []
    return [split_password(text)[1], *(found[2] for found in URI_OPTION.finditer(text))]
