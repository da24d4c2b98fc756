"""What one would write in pymongo for speed alone: two processes, and no fault handling."""

import sys
from itertools import groupby, islice
from multiprocessing import Pool

from pymongo import MongoClient, ReplaceOne
from work import JOB, PORT, SOURCE, TARGET, summarise, transform

DATES = [("k", 1), ("last_updated", 1)]


def collections():
    database = MongoClient("127.0.0.1", PORT).bench
    return database[SOURCE], database[TARGET]


def results(docs):
    if JOB != "group":
        return ({"k": d["k"], "last_updated": d["last_updated"], **transform(d)} for d in docs)
    groups = (list(members) for _, members in groupby(docs.sort("g"), lambda doc: doc["g"]))
    return ({"k": group[0]["g"], **summarise(group)} for group in groups)


def build(query, insert):
    source, target = collections()
    built = results(source.find(query))
    while batch := list(islice(built, 1000)):
        if insert:
            target.insert_many(batch, ordered=False)
        else:
            replacements = [ReplaceOne({"k": doc["k"]}, doc, upsert=True) for doc in batch]
            target.bulk_write(replacements, ordered=False)


def stale_keys(source, target):
    def dates(collection):
        return collection.find({}, {"_id": 0, "k": 1, "last_updated": 1}).hint(DATES)

    built = dates(target)
    has = next(built, None)
    for wants in dates(source):
        while has and has["k"] < wants["k"]:
            has = next(built, None)
        if has != wants:
            yield wants["k"]


if __name__ == "__main__":
    with Pool(2) as pool:
        source, target = collections()
        empty = not target.find_one()
        target.create_index("k", unique=True)
        target.create_index(DATES)
        if empty or "--full" in sys.argv:
            field = "g" if JOB == "group" else "k"
            middle = source.find_one(sort=[(field, -1)])[field] // 2
            queries = [{field: {"$lte": middle}}, {field: {"$gt": middle}}]
        else:
            keys = list(stale_keys(source, target))
            queries = [{"k": {"$in": keys[half::2]}} for half in (0, 1)]
        pool.starmap(build, [(query, empty) for query in queries])
