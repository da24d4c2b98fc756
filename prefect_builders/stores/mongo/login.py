"""Where a MongoDB server is and how to log in, with all references resolved."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self
from urllib.parse import unquote

import pymongo
from pymongo.uri_parser import split_options

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.errors import without_context
from prefect_builders.stores.secrets import MASK, conceal, redact, remember, reveal

LOOPBACK = ("localhost", "127.0.0.1", "[::1]", "::1")
DNS_PAUSES = (1, 2)
PASSWORD_MECHANISMS = ("DEFAULT", "SCRAM-SHA-1", "SCRAM-SHA-256")
CLIENT_DEFAULTS = {"uuidRepresentation": "standard", "datetime_conversion": "DATETIME_AUTO"}


@dataclass(frozen=True, repr=False)
class Login:
    """The arguments of one connection."""

    uri: str | None = None
    host: Any = "localhost"
    port: int = 27017
    username: str = ""
    password: str = ""
    auth_source: str | None = None
    mongoclient_kwargs: Document = field(default_factory=dict)

    @classmethod
    def resolve(cls, given: Document, credentials: Any = None) -> Self:
        """Read the references among `given`. What `credentials` holds takes their place."""
        settings = reveal(given)
        block = reveal(credentials or {})
        remember(settings)
        if not isinstance(block, Mapping) or not set(block) <= {f.name for f in fields(cls)}:
            raise StoreConfigurationError(
                "credentials= needs a whole login, such as BlockSecret('mongodb-credentials/NAME')."
                " Give a lone secret as password= or uri=."
            )
        for name in ("password", "uri"):
            whole = settings[name]
            if isinstance(whole, Mapping):  # The reference is to a block with a whole login.
                if not whole.get(name):
                    raise StoreConfigurationError(f"that block has no {name}; use credentials=")
                settings[name] = whole[name]
        options = {**settings["mongoclient_kwargs"], **(block.get("mongoclient_kwargs") or {})}
        settings |= {name: value for name, value in block.items() if value}
        settings["mongoclient_kwargs"] = options
        remember(settings)
        return cls(**{name: value for name, value in settings.items() if value is not None})

    @property
    def _address(self) -> str | None:
        """The URI, which pymongo also takes in place of a host."""
        if self.uri:
            return self.uri
        return self.host if "://" in self.host else None

    @property
    def database(self) -> str | None:
        """The database that the URI names."""
        if not self._address:
            return None
        _, database = _split(self._address)
        return unquote(database) or None

    @property
    def servers(self) -> str:
        """The servers, spelled the same however they were given."""
        hosts = self.host
        if self._address:
            hosts, _ = _split(self._address)
        return spell_servers(hosts.split(",") if isinstance(hosts, str) else hosts, self.port)

    @property
    def _logs_in_to_own_database(self) -> bool:
        """Whether the login is looked up in the store's database, as maggma does by default.

        A URI has its own default. X.509, Kerberos, LDAP, AWS and OIDC logins are in `$external`,
        which pymongo chooses by itself.
        """
        options = {name.lower(): value for name, value in self.mongoclient_kwargs.items()}
        mechanism = options.get("authmechanism") or "DEFAULT"
        return bool(self.username) and not self._address and mechanism in PASSWORD_MECHANISMS

    @property
    def uri_options(self) -> str:
        """The part of the URI after its question mark."""
        return (self._address or "").partition("?")[2]

    def sets(self, option: str) -> bool:
        """Say whether the user chose a client option, in the URI or beside it."""
        in_uri = re.findall(r"[?&;](\w+)=", self._address or "")
        return option.lower() in map(str.lower, [*self.mongoclient_kwargs, *in_uri])

    def client(self, name: str, database: str) -> pymongo.MongoClient[Document]:
        """Return a client for the store called `name`. It has not yet reached the server."""
        if MASK in f"{self.password}{self._address}{self.mongoclient_kwargs}":
            raise StoreConfigurationError(
                f"{name}: the store was saved without its password. "
                "Give it as an EnvSecret or a BlockSecret, which a saved store keeps."
            )
        arguments = self._client_arguments(database)
        try:
            self._check_uri_options()
            return self._start(name, arguments)
        except (
            pymongo.errors.ConfigurationError,
            ValueError,
            TypeError,
            OSError,
            Warning,
        ) as error:
            problem = redact(str(error))
        if self._address and re.search(r"://[^@]*:[^@]*[/?][^@]*@", self._address):
            problem = "the password in the URI must be percent-encoded"  # pymongo quotes pieces.
        with without_context():
            raise StoreConfigurationError(f"{name}: bad MongoDB address or option: {problem}")

    def exact_arguments(self, database: str) -> list[object]:
        """Return all that `client` gives to pymongo. Logins with the same ones may share it."""
        return [self.uri or self.host, self.port, self._client_arguments(database)]

    def with_default(self, option: str, value: object) -> Self:
        """Return the login with a client option, unless the user has chosen that one."""
        if self.sets(option):
            return self
        return replace(self, mongoclient_kwargs={**self.mongoclient_kwargs, option: value})

    def _client_arguments(self, database: str) -> Document:
        """Return our defaults and the login, overridden by `mongoclient_kwargs` in any case."""
        options = {name: value for name, value in CLIENT_DEFAULTS.items() if not self.sets(name)}
        if self.username:
            options["username"] = self.username
        if self.password:
            options["password"] = self.password
        if self.auth_source or self._logs_in_to_own_database:
            options["authSource"] = self.auth_source or database
        overridden = {name.lower() for name in self.mongoclient_kwargs}
        kept = {name: value for name, value in options.items() if name.lower() not in overridden}
        return kept | self.mongoclient_kwargs

    def _check_uri_options(self) -> None:
        """Refuse a mistyped option, such as `tsl=true`. A client would warn, and go on without."""
        if self.uri_options:
            split_options(self.uri_options, validate=True, warn=False)

    def _start(self, name: str, arguments: Document) -> pymongo.MongoClient[Document]:
        """Make the client.

        A `mongodb+srv` address is looked up here. DNS that does not answer is asked again.
        """
        for pause in (0, *DNS_PAUSES):
            time.sleep(pause)
            try:
                return pymongo.MongoClient(self.uri or self.host, self.port, **arguments)
            except pymongo.errors.ConfigurationError as error:
                if not _is_dns_outage(error.__context__):
                    raise
                problem = redact(str(error))
        raise StoreUnavailable(f"{name}: DNS did not say where MongoDB is: {problem}")


def _is_dns_outage(cause: BaseException | None) -> bool:
    from dns import exception, resolver  # Slow to import, and few addresses need it.

    return isinstance(cause, exception.Timeout | resolver.NoNameservers)


def _split(uri: str) -> tuple[str, str]:
    """Return a URI's hosts and its database, without the DNS lookups of pymongo's parser."""
    _, _, address = conceal(uri).partition("://")
    without_options, _, _ = address.partition("?")
    _, _, without_login = without_options.rpartition("@")
    hosts, _, database = without_login.partition("/")
    return hosts, database


def spell_servers(hosts: Iterable[str], default_port: int = 27017) -> str:
    """Return the servers as sorted `host:port` pairs, with one name for this machine."""
    spelled = set()
    for address in hosts:
        host = address.strip().lower()
        port = str(default_port)
        if with_port := re.fullmatch(r"(.+):(\d+)", host):
            host, port = with_port.groups()
        if host in LOOPBACK:
            host = "localhost"
        spelled.add(f"{host}:{port}")
    return ",".join(sorted(spelled))


def are_on_this_machine(servers: str) -> bool:
    """Return whether all the servers, as `spell_servers` gave them, are local."""
    hosts = [server.rpartition(":")[0] for server in servers.split(",")]
    return all(host == "localhost" or host.endswith(".sock") for host in hosts)
