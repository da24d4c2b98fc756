"""Reading the `.bson` file that mongodump writes for a collection."""

import io
from collections.abc import Iterator
from pathlib import Path

import bson

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.local.json_files import OPENERS, read_bytes


def is_bson(path: Path) -> bool:
    """Return whether the name ends in `.bson`, or in that and a compression's suffix."""
    unpacked = path.with_suffix("") if path.suffix.lower() in OPENERS else path
    return unpacked.suffix.lower() == ".bson"


def parse(path: Path) -> Iterator[tuple[int, Document]]:
    """Yield each document with its number, counting from 1."""
    number = 1
    try:
        for document in bson.decode_file_iter(io.BytesIO(read_bytes(path)), CODEC):
            yield number, document
            number += 1
    except bson.InvalidBSON as error:
        raise StoreConfigurationError(
            f"{path}, document {number}: this is not valid BSON ({error}). The file may be cut "
            "short. Dump the collection again, without --archive."
        ) from None
