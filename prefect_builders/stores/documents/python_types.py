"""The BSON counterparts of Python's types, and of NumPy's, pandas' and pydantic's."""

import dataclasses
import sys
from collections.abc import Mapping, MappingView
from datetime import date, datetime, time
from decimal import Context, Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

import bson

_DECIMAL128_DIGITS = 34


def simplify(value: Any) -> Any:
    """Return a value that is one step closer to BSON's types, or `value` if there is none."""
    # A value cannot come from a library that was never imported, so none is imported here.
    numpy = sys.modules.get("numpy")
    pandas = sys.modules.get("pandas")
    pydantic = sys.modules.get("pydantic")
    if isinstance(value, type):
        return value
    if isinstance(value, Enum):
        return value.value
    if pandas and (value is pandas.NaT or value is pandas.NA):
        return None
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _simplify_numpy(value)
    if callable(getattr(value, "as_dict", None)):
        return value.as_dict()
    if pydantic and isinstance(value, pydantic.BaseModel):
        return value.model_dump(by_alias=True)
    if pydantic and isinstance(value, pydantic.AnyUrl):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | range | MappingView):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime.combine(value, time())
    if isinstance(value, Decimal):
        return bson.Decimal128(Context(prec=_DECIMAL128_DIGITS).plus(value))
    if isinstance(value, PurePath | time):
        return str(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value


def _simplify_numpy(value: Any) -> Any:
    kind = value.dtype.kind
    if kind == "M":  # Dates in nanoseconds would come out as integers.
        return value.astype("datetime64[ms]").tolist()
    if kind == "f":
        return value.astype(float).tolist()
    if kind in ("m", "c"):  # BSON has no type for durations or for complex numbers.
        return value
    return value.tolist()
