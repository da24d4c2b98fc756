"""Equal results stop a cascade, results can be kept, and revisions come from what was read."""

from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import start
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
                run.record(spec, run_chunk(run.host, spec))
            return run.finalize()

    builder().run_stages(Options(), slow_reduce)
    source.remove_docs({"k": 9})
    builder().run()
    assert column(target, "a") == {"all": 21}
