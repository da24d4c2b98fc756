"""Finding documents by `_id` in a clustered collection, which has no index on it.

For `$in`, MongoDB reads such a collection from the least value to the greatest. It seeks each value
only for a top-level `$or` whose branches are ranges, and that nothing stands beside.
"""

from collections.abc import Iterator
from typing import Any

import bson
from pymongo.collection import Collection

from prefect_builders import limits
from prefect_builders.pages import grouper
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.mongo.connection import Connection


def as_seeks(
    criteria: Document, collection: Collection[Document], connection: Connection
) -> Iterator[Document]:
    """Yield queries that together match the same as `criteria`. Usually there is just one."""
    split = _without_id_list(criteria)
    if split is None or not connection.is_clustered(collection):
        yield criteria
    else:
        yield from _seeks(*split, collection.codec_options)


def _without_id_list(criteria: Document) -> tuple[list[Any], Document] | None:
    """Split the criteria into a list of `_id`s and the other conditions, if they list any."""
    clauses = [{name: value} for name, value in criteria.items() if name != "$and"]
    clauses += criteria.get("$and", [])
    lists = [clause for clause in clauses if _is_id_list(clause)]
    # A query may have only one `$text`, which uses its own index anyway.
    if not lists or any("$text" in clause for clause in clauses):
        return None
    shortest = min(lists, key=lambda clause: len(clause["_id"]["$in"]))
    others = [clause for clause in clauses if clause is not shortest]
    return shortest["_id"]["$in"], {"$and": others} if others else {}


def _is_id_list(clause: Document) -> bool:
    condition = clause.get("_id")
    if len(clause) != 1 or not isinstance(condition, dict) or list(condition) != ["$in"]:
        return False
    return not any(isinstance(value, bson.Regex) for value in condition["$in"])


def _seeks(ids: list[Any], others: Document, codec: Codec) -> Iterator[Document]:
    """Queries that between them match the documents that have these `_id`s and meet `others`."""
    distinct = {order_key(id_): id_ for id_ in ids}.values()
    repeated_bytes = len(bson.encode(others, codec_options=codec))
    at_once = min(limits.CLUSTERED_SEEKS, max(1, limits.KEY_LIST_BYTES // repeated_bytes))
    for some in grouper(distinct, at_once):
        yield {"$or": [both({"_id": {"$gte": id_, "$lte": id_}}, others) for id_ in some]}
