"""Reading a moment in time from the many ways that documents spell one."""

import re
import reprlib
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import bson

EPOCH = datetime(1970, 1, 1)
# A number is read as seconds since 1970 if it is below this, and otherwise as milliseconds.
# As seconds this is the year 5138, and as milliseconds 1973.
SMALLEST_MILLISECONDS = 1e11

YEAR_FIRST = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    r"(?:[T ]\s*(\d\d?):(\d\d?)(?::(\d\d?)(?:[.,](\d+))?)?"
    r" ?(?:Z|(?:UTC|GMT)?(?:([-+])(\d\d?)(?::?(\d\d))?)?))?",
    re.IGNORECASE,
)
PAST_MILLISECONDS = re.compile(r"(?::\d\d?|T\d{6})[.,]\d{3}(\d+)")
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
NAMED_MONTH = re.compile(
    rf"(?:[a-z]+,? )?(?:\d\d?[ -]{MONTH}|{MONTH} \d\d?),?[ -]\d{{4}}"
    r"(?:,? \d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: [AP]M)?(?: GMT| UTC| [-+]\d{4})?)?",
    re.IGNORECASE,
)


def to_datetime(value: Any) -> datetime:
    """Return `value` as a naive UTC datetime cut to milliseconds, which is how MongoDB keeps it.

    Raises `ValueError` for anything unreadable or ambiguous.
    """
    is_plain = type(value) is datetime and value.tzinfo is None
    moment: datetime = value if is_plain else to_exact_datetime(value)
    extra = moment.microsecond % 1000
    return moment - timedelta(microseconds=extra) if extra else moment


def utc_now() -> datetime:
    """Return the present time, in the form that `to_datetime` gives and a store hands back."""
    return to_datetime(datetime.now(UTC))


def to_exact_datetime(value: Any) -> datetime:
    """Return `value` as a naive UTC datetime that keeps its microseconds."""
    try:
        moment = value if type(value) is datetime else _read(value)
        if moment.tzinfo is not None:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError, TypeError, KeyError):
        raise ValueError(
            f"cannot read {reprlib.repr(value)} as a time: use a datetime, or year-first text "
            "such as '2024-01-31T09:30:00Z'"
        ) from None
    return moment


def remainder(value: Any) -> float:
    """Return the part of a time that `to_datetime` cuts off.

    That is a fraction of a millisecond, or a `Timestamp`'s count. Two times are the same only if
    their remainders are equal too.
    """
    if isinstance(value, datetime):
        nanoseconds = value.microsecond % 1000 * 1000 + getattr(value, "nanosecond", 0)  # pandas
        return nanoseconds / 1e6
    if isinstance(value, str):
        digits = PAST_MILLISECONDS.search(value)
        return float(f"0.{digits[1]}") if digits else 0.0
    if isinstance(value, bson.Timestamp):
        return float(value.inc)
    if isinstance(value, float):
        milliseconds = Decimal(str(value))
        if abs(value) < SMALLEST_MILLISECONDS:
            milliseconds *= 1000
        return float(milliseconds % 1)
    if isinstance(value, Mapping):
        return remainder(value.get("string", value.get("$date")))
    return 0.0


def _read(value: Any) -> datetime:
    if isinstance(value, str):
        return _read_text(value.strip())
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    if isinstance(value, bson.Timestamp):
        return value.as_datetime()
    if isinstance(value, bson.DatetimeMS):
        return EPOCH + timedelta(milliseconds=int(value))
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if abs(number) < SMALLEST_MILLISECONDS:
            return EPOCH + timedelta(seconds=number)
        return EPOCH + timedelta(milliseconds=number)
    if isinstance(value, Mapping):
        return _read_json_object(value)
    raise ValueError


def _read_json_object(value: Mapping[str, Any]) -> datetime:
    """Read a date as monty writes it, or as Extended JSON does."""
    if value.get("@class") == "datetime":
        return _read_text(str(value["string"]))
    inner = value["$date"]
    if isinstance(inner, bool):
        raise ValueError
    if isinstance(inner, str):
        return _read_text(inner)
    milliseconds = inner["$numberLong"] if isinstance(inner, Mapping) else inner
    return EPOCH + timedelta(milliseconds=int(milliseconds))


def _looks_like_iso(text: str) -> bool:
    """Return whether text has the shape of `2024-01-31`, `2024-01-31T…` or `20240131T…`.

    `fromisoformat` takes any character before the time, and would read a long number as a date.
    """
    if text[4:5] == "-":
        return text[10:11] in ("", "T", " ")
    return text[8:9] == "T"


def _read_text(text: str) -> datetime:
    if _looks_like_iso(text):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    found = YEAR_FIRST.fullmatch(text)
    if not found:
        return _read_named_month(text)
    *parts, fraction, sign, hours, minutes = found.groups("0")
    year, month, day, hour, minute, second = map(int, parts)
    microsecond = int(fraction[:6].ljust(6, "0"))
    moment = datetime(year, month, day, hour, minute, second, microsecond)
    if int(hours) > 23 or int(minutes) > 59:
        raise ValueError
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    return moment + offset if sign == "-" else moment - offset


def _read_named_month(text: str) -> datetime:
    """Read text such as `3 Jan 2024 10:00`, where the order of day and month is clear."""
    if not NAMED_MONTH.fullmatch(text):
        raise ValueError
    from dateutil.parser import parse

    return parse(text, default=EPOCH)
