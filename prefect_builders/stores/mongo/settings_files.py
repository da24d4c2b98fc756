"""The arguments of a `MongoStore`, from the files in which other tools keep them."""

from collections.abc import Mapping
from pathlib import Path

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.values import Document


def read_db_file(filename: str | Path) -> Document:
    """Return the store's arguments from a file of maggma's or of pymatgen-db's."""
    settings = _read(filename)
    if "collection" in settings:
        settings["collection_name"] = settings.pop("collection")
    settings.pop("aliases", None)  # pymatgen-db's query shortcuts, not an argument.
    for role in ("admin", "readonly"):  # pymatgen-db's logins; the first one present is used.
        user = settings.pop(f"{role}_user", "")
        password = settings.pop(f"{role}_password", "")
        if user and not settings.get("username"):
            settings |= {"username": user, "password": password}
    return settings


def read_launchpad_file(lp_file: str | Path) -> Document:
    """Return the store's arguments from a FireWorks launchpad file."""
    pad = _read(lp_file)
    names = {"name": "database", "authsource": "auth_source"}
    names |= {name: name for name in ("username", "password", "mongoclient_kwargs")}
    names |= {"host": "uri"} if pad.get("uri_mode") else {"host": "host", "port": "port"}
    return {ours: pad[theirs] for theirs, ours in names.items() if pad.get(theirs)}


def _read(path: str | Path) -> Document:
    """Return the settings in a JSON or YAML file."""
    from monty.serialization import loadfn
    from ruamel.yaml.error import YAMLError

    try:
        settings = loadfn(path)
    except OSError as error:
        raise StoreConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, YAMLError):  # Their text quotes the file, which holds a password.
        settings = None
    if not isinstance(settings, Mapping):
        raise StoreConfigurationError(f"{path} does not hold settings as valid JSON or YAML")
    return dict(settings)
