import pytest

from prefect_builders import BuildFailed, ConfigurationError, builder_flow
from tests.support.shop import Sum, column, contents, docs, edit
from tests.support.templates import Map, total


def test_a_failure_keeps_the_good_document_and_heals(make, pair, monkeypatch):
    make(*pair).run()
    before = contents(pair[1])
    edit(pair[0], 2, g=7)
    monkeypatch.setenv("BROKEN", "2")
    for _ in range(2):
        report = make(*pair).run()
        assert (report.ok, report.failed) == (False, 1)
        assert contents(pair[1]) == before
    (failure,) = make(*pair).failures()
    assert failure.error == "ConnectionError: the service is down"
    untried = make(*pair, retry_failed=False).run()
    assert (untried.ok, untried.failed, untried.failed_earlier) == (False, 0, 1)
    assert "the service is down" in untried.summary()
    monkeypatch.delenv("BROKEN")
    assert make(*pair).run().ok
    assert list(make(*pair).failures()) == []
    assert contents(pair[1]) != before


def test_downstream_keeps_the_good_document_too(any_store, monkeypatch):
    source, copies, sums = (any_store(n, key=k) for n, k in zip("abc", "kkg", strict=True))
    source.update(docs())

    def build():
        return Map(source, copies).run().ok, Sum(copies, sums).run().ok, column(sums, "sum")

    build()
    edit(source, 2, a=100)
    monkeypatch.setenv("BROKEN", "2")
    assert build() == (False, True, {0: 9, 1: 12})
    monkeypatch.delenv("BROKEN")
    assert build() == (True, True, {0: 106, 1: 12})


def test_a_failed_full_rebuild_is_tried_again(make, pair, monkeypatch):
    make(*pair).run()
    monkeypatch.setenv("BROKEN", "2")
    assert [make(*pair).run(full=full).failed for full in (True, False)] == [1, 1]
    assert total(pair[1]) == 21


def test_a_failure_goes_with_its_source(make, pair, monkeypatch):
    monkeypatch.setenv("BROKEN", "2")
    assert not make(*pair).run().ok
    pair[0].remove_docs({"k": 2})
    assert make(*pair).run().ok
    assert (list(make(*pair).failures()), pair[1].count({"state": "failed"})) == ([], 0)


@pytest.mark.parametrize(("allowed", "ok"), [(1, False), (2, True), (0.01, False), (0.02, True)])
def test_max_failures_is_a_number_or_a_share_in_every_run(sqlite, monkeypatch, allowed, ok):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs(100))
    monkeypatch.setenv("BROKEN", "2 3")
    runs = [{}, {}, {"retry_failed": False}, {"query": {"k": 7}}]
    assert {Map(source, target).run(max_failures=allowed, **each).ok for each in runs} == {ok}


def test_max_failures_is_checked(pair):
    with pytest.raises(ConfigurationError, match=r"or a share such as 0\.01, not 1\.5"):
        Map(*pair).run(max_failures=1.5)


@pytest.mark.usefixtures("prefect")
def test_an_old_failure_gets_one_attempt_and_a_new_one_its_retries(sqlite, calls):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs(1))

    def broken(doc):
        calls.add(doc["k"])
        raise ConnectionError

    flow = builder_flow(Map.from_function(broken, source, target, version=1), retry_delay=0)
    for attempts in (3, 1):
        with pytest.raises(BuildFailed):
            flow()
        assert calls.take() == {"0": attempts}


def test_a_template_that_picks_its_own_items_keeps_good_documents(pair, monkeypatch):
    class Picky(Map):
        def get_items(self):
            return self.source.query()

    Picky(*pair).run()
    monkeypatch.setenv("BROKEN", "2")
    assert (Picky(*pair).run().ok, total(pair[1])) == (False, 21)
