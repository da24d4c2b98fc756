"""For `prefect-builders run`, or as a script for the serial `run()`."""

from work import (
    COMPARE_CONTENT,
    JOB,
    PORT,
    SOURCE,
    TARGET,
    VERSION,
    split,
    summarise,
    timed_run,
    transform,
)

from prefect_builders import FlatMapBuilder, GroupBuilder, MapBuilder
from prefect_builders.stores import MongoStore


class Summarise(GroupBuilder):
    def unary_function(self, items):
        return summarise(items)


class Split(FlatMapBuilder):
    def unary_function(self, item):
        return split(item)


source, target = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in (SOURCE, TARGET))
if JOB == "group":
    __builder__ = Summarise(source, target, ["g"])
elif JOB == "flat":
    __builder__ = Split(source, target)
else:
    __builder__ = MapBuilder.from_function(
        transform, source, target, compare_content=COMPARE_CONTENT, version=VERSION
    )

if __name__ == "__main__":
    timed_run(__builder__)
