import pytest

from benchmarks import chaos, release_chaos, watch_chaos


@pytest.mark.usefixtures("needs_mongod")
def test_a_short_chaos_run_converges_on_a_clean_build(tmp_path, prefect):
    result = chaos.run(tmp_path, prefect, documents=8_000, faults=5, seed=1)
    assert set(+result.faults) == {"worker", "flow", "mongod"}
    assert (result.lost, result.duplicated, result.different, result.processes_left) == (0, 0, 0, 0)


@pytest.mark.usefixtures("needs_mongod")
def test_a_watch_rides_out_kills_and_elections_on_a_replica_set_of_three(tmp_path):
    result = watch_chaos.run(tmp_path, documents=400, faults=7, seed=1)
    assert set(result.faults) == set(watch_chaos.FAULTS)
    assert result.edits
    assert not result.wrong


@pytest.mark.usefixtures("needs_mongod")
def test_a_reader_sees_only_whole_releases_while_their_commands_are_killed(tmp_path):
    result = release_chaos.run(tmp_path, 300, ["undone", "finished"], seed=1)
    assert result.readings
    assert not result.wrong
