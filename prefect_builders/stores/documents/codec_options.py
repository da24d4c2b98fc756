"""What a store's codec options do to values, and which of them a builder's results depend on."""

from datetime import datetime
from typing import Any
from uuid import UUID

import bson

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document

_BSON_TYPES = (bson.ObjectId, bson.Int64, bson.Timestamp, UUID, datetime)
_BUILT_IN_TYPES = (str, int, float, bool, bytes, list, dict, type(None))
NEEDED_AS_STORED = _BSON_TYPES + _BUILT_IN_TYPES
"""The types of keys, times and records, which a builder cannot recognise once they are changed."""


def recoded(value: Any, written_with: Codec, read_with: Codec) -> Any:
    """Return the value as it comes back when it is stored with one codec and read with another."""
    if written_with is CODEC and read_with is CODEC:
        return value
    return from_bson(to_bson({"": value}, codec=written_with), read_with)[""]


def with_standard_uuids(codec: Codec) -> Codec:
    """Return the codec with the one representation in which any store reads a UUID back as one."""
    if codec is CODEC:
        return codec
    standard = codec.with_options(uuid_representation=CODEC.uuid_representation)
    return CODEC if standard == CODEC else standard


def choices_in(codec: Codec, store_name: str) -> Document:
    """Return the options that differ from the default ones, for a builder's fingerprint.

    Raises `StoreConfigurationError` if a builder cannot work with them.
    """
    options = [
        "uuid_representation",
        "tz_aware",
        "tzinfo",
        "unicode_decode_error_handler",
        "datetime_conversion",
    ]
    choices = {
        option: getattr(codec, option)
        for option in options
        if getattr(codec, option) != getattr(CODEC, option)
    }
    # Before pymongo 4.14, a registry has no public way to show what it holds.
    registry = codec.type_registry
    for kind in registry._decoder_map:
        if kind in NEEDED_AS_STORED:
            raise StoreConfigurationError(
                f"the type_registry of {store_name} decodes {kind.__name__}, which a builder needs "
                "as it is stored, to follow keys and changes. Take that decoder out of this "
                "store's options, and convert the value in your function."
            )
    conversions = [*registry._decoder_map.values(), *registry._encoder_map.values()]
    if registry._fallback_encoder:
        conversions.append(registry._fallback_encoder)
    if conversions:
        choices["type_registry"] = conversions
    return choices


def check_round_trip(codec: Codec, store_name: str) -> None:
    """Refuse a codec with which a document that is read and written again would change."""
    for kind, decode in codec.type_registry._decoder_map.items():
        decoder = getattr(decode, "__self__", None)  # `decode` is one of its methods.
        if not hasattr(decoder, "transform_python"):
            raise StoreConfigurationError(
                f"the type_registry of {store_name} decodes {kind.__name__} but cannot encode it "
                "again, so moving a document would change it. Make that decoder a TypeCodec, or "
                "take it out of the target's options."
            )
