import logging

import pytest
from markdown_it import MarkdownIt

import prefect_builders.tasks.logs  # noqa: F401 - it installs the filter
from prefect_builders import ConfigurationError, Lookup, MapBuilder
from prefect_builders.engine.report import MAX_FAILURES_LISTED, Counts, Report, Timing
from prefect_builders.flows.summary import Inputs, summary_of
from prefect_builders.incremental.failures import Failure
from prefect_builders.stores import MemoryStore
from tests.support.shop import docs, edit


def cells(report):
    """The parsed content of each table cell and heading."""
    tokens = MarkdownIt("commonmark").enable("table").parse(summary_of(report, Inputs(), []))
    return [token.children for token in tokens if token.type == "inline"]


def test_the_summary_has_counts_rate_and_slowest_items():
    report = Report(builder="B", built=3_000, seconds=2, slowest=(Timing(0.25, "'tortoise'"),))
    texts = [cell[0].content for cell in cells(report)]
    assert texts[:6] == ["built", "unchanged", "failed", "deleted", "seconds", "items a second"]
    assert texts[6:12] == ["3,000", "0", "0", "0", "2.0", "1,500"]
    assert texts[-2:] == ["'tortoise'", "0.250"]


@pytest.mark.parametrize(
    "error",
    ["<b>x</b>", "[a](/b)", "`", "``` ` ``", "a | b", r"a \| *b*", r"\\| *b*", "a\n\n# b", "\\"],
)
def test_an_error_is_one_code_span(error):
    found = cells(Report(builder="B", failed=1, failures=(Failure(1, error),)))
    [span] = found[[cell and cell[0].content for cell in found].index("chunk") + 2]
    assert span.type == "code_inline"
    assert span.content.replace("\\", "") == " ".join(error.split()).replace("\\", "")


@pytest.mark.parametrize(("seconds", "shown"), [(7, "0.43"), (90_000, "0.000033"), (1, "3.0")])
def test_a_small_rate_is_not_shown_as_zero(seconds, shown):
    assert f"| {shown} |" in summary_of(Report(builder="B", built=3, seconds=seconds), Inputs(), [])


def test_an_item_that_was_tried_again_is_listed_once_among_the_slowest():
    tries = [Counts(slowest=(Timing(seconds, "7"), Timing(0.1, "8"))) for seconds in (2, 3, 1)]
    assert sum(tries, Counts()).slowest == (Timing(3, "7"), Timing(0.1, "8"))


def test_the_summary_says_why_items_were_built():
    source, rates, target = (MemoryStore(key="k") for _ in range(3))
    source.update(docs())
    rates.update([{"k": 0, "rate": 1}, {"k": 1, "rate": 1}])

    def price(doc, rate):
        return {"a": doc["a"] * rate["rate"]}

    builder = MapBuilder.from_function(price, source, target, lookups={"rate": Lookup(rates, "g")})
    edit(source, 0, a=None)
    builder.run()
    rates.update({"k": 1, "rate": 2})
    edit(source, 2, a=9)
    source.update(docs(7)[6])
    summary = summary_of(builder.run(), Inputs(), [])
    assert summary.partition("Why items were built")[2].splitlines()[4:8] == [
        "| 1 | They are new | ` price ` |",
        "| 1 | Their source changed | ` price ` |",
        "| 3 | A look-up has another answer: ` rate ` | ` price ` |",
        "| 1 | They had failed before | ` price ` |",
    ]
    assert "Why items" not in summary_of(builder.run(retry_failed=False), Inputs(), [])


def test_the_table_of_failures_is_bounded():
    failures = tuple(Failure("k" * 10_000, "e" * 10_000) for _ in range(500))
    summary = summary_of(Report(builder="B") + Counts(failed=500, failures=failures), Inputs(), [])
    assert f"Failures ({MAX_FAILURES_LISTED} of 500)" in summary
    assert len(summary) < 26_000


def test_prefects_log_of_our_error_has_its_cause_and_no_traceback():
    error = ConfigurationError("shop.py has no __builder__")
    record = logging.makeLogRecord({"msg": "Cannot load the flow", "exc_info": (None, error, None)})
    assert logging.getLogger("prefect.flow_runs").filter(record)
    assert (record.getMessage(), record.exc_info) == (f"Cannot load the flow: {error}", None)
