import pytest

from prefect_builders.incremental.changes.steady_queries import STEADY_OPERATORS, unsteady_parts


@pytest.mark.parametrize(
    ("query", "parts"),
    [
        (None, []),
        ({"a": {"$in": [1, "$5"]}, "$or": [{"b.$id": 1}, {"c": {"$regex": "x"}}]}, []),
        ({"$expr": {"$map": {"input": "$$ROOT.a", "in": {"$add": ["$$this", 1]}}}}, []),
        ({"$expr": {"$eq": ["$a", {"$literal": {"$rand": "$$NOW"}}]}}, []),
        ({"$expr": {"$lt": ["$at", {"$currentDate": {}}]}}, ["$currentDate"]),
        ({"$expr": {"$lt": ["$at", {"$dateAdd": {"startDate": "$$NOW"}}]}}, ["$$NOW"]),
        ({"$expr": {"$in": ["$role", "$$USER_ROLES.role"]}}, ["$$USER_ROLES"]),
        ({"$and": [{"$where": "true"}, {"$sampleRate": 0.5}]}, ["$where", "$sampleRate"]),
        ({"$expr": {"$notYetInvented": []}}, ["$notYetInvented"]),
    ],
)
def test_what_may_match_differently_without_a_write(query, parts):
    assert list(unsteady_parts(query)) == parts


def test_no_operator_that_looks_beyond_the_document_is_listed():
    beyond = {"$accumulator", "$createObjectId", "$createUUID", "$function", "$meta", "$rand"}
    assert STEADY_OPERATORS.isdisjoint(beyond)
