"""Releases from a flow's form."""

import pytest

from prefect_builders import BuildFailed, builder_flow, pipeline_flow
from tests.support.templates import Map, total

pytestmark = pytest.mark.usefixtures("prefect")


def pages(prefect, target):
    of_target = {"key": {"like_": f"status-{target.collection_name}"}}
    return prefect.post("artifacts/filter", artifacts=of_target)


def test_each_step_is_an_answer_on_a_builder_s_form(source, target, prefect):
    Map(source, target).run()
    flow = builder_flow(Map(source, target, 2), workers=1)
    before = pages(prefect, target)
    assert flow(release_action="stage").built == 6
    assert [each.changed for each in flow(release_action="diff")] == [6]
    assert (total(target), pages(prefect, target)) == (21, before)
    flow(release_action="publish")
    assert total(target) == 42
    assert "Fresh" in max(pages(prefect, target), key=lambda page: page["created"])["data"]
    flow(release_action="rollback")
    assert total(target) == 21


def test_a_pipeline_s_flow_publishes_only_if_every_check_passes(store, source, target):
    def small(store):
        return total(store) < 50

    def builders(factor):
        return [Map(source, target, factor), Map(target, last, name="last", checks=[small])]

    last = store("last", key="k")
    for builder in builders(1):
        builder.run()
    with pytest.raises(BuildFailed):
        pipeline_flow(builders(3), workers=1)(release_action="stage")
    flow = pipeline_flow(builders(2), workers=1)
    flow(release_action="stage")
    assert (total(target), total(last)) == (21, 21)
    flow(release_action="publish")
    assert (total(target), total(last)) == (42, 42)


def test_a_flow_releases_a_builder_with_staged_true(source, target):
    Map(source, target).run()
    report = builder_flow(Map(source, target, 2, staged=True), workers=1)()
    assert (report.built, report.release) == (6, f"Published {target.name}.")
    assert total(target) == 42
