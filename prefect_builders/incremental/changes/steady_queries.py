"""Whether a document can begin or cease to match a query without being written.

A change feed says nothing of such a document, so a builder with such a query has to scan. What is
listed here is the operators that depend on the document alone. One that MongoDB adds later thus
costs a scan until it is listed, and never a wrong result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_STEADY_BY_KIND = {
    "matching": """
        all and bitsAllClear bitsAllSet bitsAnyClear bitsAnySet comment elemMatch eq exists expr
        gt gte in jsonSchema lt lte mod ne nin nor not options or regex size type
    """,
    "text": "caseSensitive diacriticSensitive language search text",
    "places": """
        box center centerSphere geoIntersects geometry geoWithin maxDistance minDistance near
        nearSphere polygon
    """,
    "the fields of a DBRef": "db id ref",
    "arithmetic": """
        abs acos acosh add asin asinh atan atan2 atanh avg bitAnd bitNot bitOr bitXor ceil cos
        cosh degreesToRadians divide exp floor ln log log10 max min multiply pow radiansToDegrees
        round sin sinh sqrt stdDevPop stdDevSamp subtract sum tan tanh trunc
    """,
    "conditions": "cmp cond ifNull let literal switch",
    "lists and documents": """
        allElementsTrue anyElementTrue arrayElemAt arrayToObject bsonSize concatArrays filter first
        firstN getField indexOfArray isArray last lastN map maxN mergeObjects minN objectToArray
        range reduce reverseArray setDifference setEquals setField setIntersection setIsSubset
        setUnion slice sortArray unsetField zip
    """,
    "strings": """
        binarySize concat indexOfBytes indexOfCP ltrim regexFind regexFindAll regexMatch replaceAll
        replaceOne rtrim split strcasecmp strLenBytes strLenCP substr substrBytes substrCP toLower
        toUpper trim
    """,
    "given dates": """
        dateAdd dateDiff dateFromParts dateFromString dateSubtract dateToParts dateToString
        dateTrunc dayOfMonth dayOfWeek dayOfYear hour isoDayOfWeek isoWeek isoWeekYear millisecond
        minute month second tsIncrement tsSecond week year
    """,
    "types": """
        convert isNumber toBool toDate toDecimal toDouble toInt toLong toObjectId toString toUUID
    """,
}
STEADY_OPERATORS = frozenset(
    f"${name}" for names in _STEADY_BY_KIND.values() for name in names.split()
)
STEADY_VARIABLES = frozenset({"$$CURRENT", "$$REMOVE", "$$ROOT"})


def unsteady_parts(query: Any) -> Iterator[str]:
    """Yield the query's operators and variables that may depend on more than the document."""
    if isinstance(query, Mapping):
        for name, argument in query.items():
            if str(name).startswith("$") and name not in STEADY_OPERATORS:
                yield name
            elif name != "$literal":
                yield from unsteady_parts(argument)
    elif isinstance(query, list | tuple):
        for item in query:
            yield from unsteady_parts(item)
    elif isinstance(query, str) and _is_system_variable(query):
        variable = query.partition(".")[0]
        if variable not in STEADY_VARIABLES:
            yield variable


def _is_system_variable(text: str) -> bool:
    """MongoDB keeps the names that begin with a capital, as `$$NOW` does, for its own variables."""
    return text.startswith("$$") and text[2:3].isupper()
