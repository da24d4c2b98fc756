"""Equal results stop a cascade, results can be kept, and revisions come from what was read."""

import pytest

from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.mapreduce import MapReduceBuilder
from tests.support.shop import THEN, Sum, column, edit
from tests.support.templates import Map, total


def test_an_equal_result_is_no_change_downstream(make, pair, store):
    below = Sum(pair[1], store("sums", key="id"), by=["state"], query={"a": {"$gt": 0}})
    make(*pair).run()
    below.run()
    assert make(*pair).run(full=True).built
    assert below.run().built == 0


def test_keep_results_accepts_the_present_documents(make, pair, store):
    below = Sum(pair[1], store("sums", key="id"), by=["state"], query={"a": {"$gt": 0}})
    make(*pair).run()
    below.run()
    kept = make(*pair, factor=2).run(keep_results=True)
    assert (kept.built, kept.mapped, below.run().built) == (0, 0, 0)
    assert (make(*pair, factor=2).run().built, total(pair[1])) == (0, 21)


def test_keep_results_still_builds_what_has_changed(pair):
    Map(*pair).run()
    edit(pair[0], 0, a=10)
    assert "changed in the builder: parameter factor" in Map(*pair, factor=2).plan().notes
    report = Map(*pair, factor=2).run(keep_results=True)
    assert (report.built, report.kept, total(pair[1])) == (1, 5, 40)


def test_a_reduce_that_overlaps_another_run_writes_the_revision_that_it_read(pair):
    source, target = pair

    def builder():
        return MapReduceBuilder(
            source, target, [lambda doc: [("all", doc["a"])]], lambda k, some: {"a": sum(some)}
        )

    def slow_reduce(phase, options):
        with start(phase, options, Setting(serial=True)) as run:
            run.connect()
            run.prechunk()
            if phase.name.endswith("reduce"):
                source.update({"k": 9, "a": 1000, "last_updated": THEN})
                builder().run()
            while spec := run.next_chunk():
                run.record(spec, run_chunk(run.loaded, spec))
            return run.finalize()

    in_stages(define(builder()), Options(), slow_reduce)
    source.remove_docs({"k": 9})
    builder().run()
    assert column(target, "a") == {"all": 21}


def test_a_template_that_sets_its_own_query_follows_edits_of_its_code(pair):
    class Steering(Map):
        def get_items(self):
            self.query = {"g": 0}
            return super().get_items()

    assert [Steering(*pair, factor=factor).run().built for factor in (1, 1, 2)] == [3, 0, 3]


@pytest.mark.parametrize("part", [{"limit": 1}, {"query": {"k": 0}}])
def test_a_map_reduce_publishes_no_totals_of_part_of_its_data(pair, part):
    def summing(factor):
        return MapReduceBuilder(
            *pair, [lambda doc: [("all", doc["a"] * factor)]], lambda k, some: {"a": sum(some)}
        )

    summing(1).run()
    report = summing(10).run(**part)
    assert (report.mapped, report.unfinished, total(pair[1])) == (1, 5, 21)
    assert (summing(10).run().mapped, total(pair[1])) == (5, 210)
