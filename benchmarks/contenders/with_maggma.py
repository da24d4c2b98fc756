"""For maggma's `mrun`, or as a script for its `run()`."""

from maggma.builders import GroupBuilder, MapBuilder
from maggma.stores import MongoStore
from work import JOB, PORT, SOURCE, TARGET, summarise, timed_run, transform


class Transform(MapBuilder):
    def unary_function(self, item):
        return transform(item)


class Summarise(GroupBuilder):
    def unary_function(self, items):
        return summarise(items)


source, target = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in (SOURCE, TARGET))
__builder__ = Summarise(source, target, ["g"]) if JOB == "group" else Transform(source, target)

if __name__ == "__main__":
    timed_run(__builder__)
