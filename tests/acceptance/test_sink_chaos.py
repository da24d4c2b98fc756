import pytest

from benchmarks import sink_chaos


@pytest.mark.usefixtures("needs_mongod", "postgres_server")
def test_a_watch_into_postgresql_rides_out_kills_and_crashes(tmp_path):
    result = sink_chaos.run(tmp_path, documents=400, faults=5, seed=1)
    assert set(result.faults) == set(sink_chaos.FAULTS)
    assert result.edits
    assert not result.wrong
