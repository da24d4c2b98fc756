"""A MongoDB store's codec options, which say how Python's values and BSON's correspond."""

from typing import Any
from urllib.parse import parse_qsl

from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import common

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.mongo.login import Login

# The client's options, in lower case, and their names in `CodecOptions`.
OPTIONS = {
    "uuidrepresentation": "uuid_representation",
    "tz_aware": "tz_aware",
    "tzinfo": "tzinfo",
    "type_registry": "type_registry",
    "datetime_conversion": "datetime_conversion",
    "unicode_decode_error_handler": "unicode_decode_error_handler",
}


def codec_for(login: Login, store_name: str) -> Codec:
    """Return the codec that this login's client will have, without reaching any server."""
    given = [*parse_qsl(login.uri_options.replace(";", "&")), *login.mongoclient_kwargs.items()]
    try:
        chosen = {
            OPTIONS[name.lower()]: common.validate(name, value)[1]
            for name, value in given
            if name.lower() in OPTIONS and value is not None
        }
        return with_defaults(CODEC.with_options(**chosen))
    except (KeyError, TypeError, ValueError) as error:
        raise StoreConfigurationError(f"{store_name}: bad MongoDB option: {error}") from None


def with_defaults(chosen: CodecOptions[Any]) -> Codec:
    """Return a client's codec for plain dicts, with our default wherever pymongo's would fail.

    pymongo's own defaults refuse to store a UUID, and to read a date that Python cannot hold.
    """
    codec = chosen.with_options(
        document_class=dict,
        unicode_decode_error_handler=chosen.unicode_decode_error_handler or "strict",
    )
    if codec.uuid_representation == UuidRepresentation.UNSPECIFIED:
        codec = codec.with_options(uuid_representation=CODEC.uuid_representation)
    if codec.datetime_conversion == DatetimeConversion.DATETIME:
        codec = codec.with_options(datetime_conversion=CODEC.datetime_conversion)
    return CODEC if codec == CODEC else codec


def without_zone(codec: Codec) -> Codec:
    """Return the codec with dates in naive UTC, for values that only the engine compares."""
    return codec.with_options(tz_aware=False, tzinfo=None) if codec.tz_aware else codec
