import pytest

from benchmarks import chaos


@pytest.mark.usefixtures("needs_mongod")
def test_a_short_chaos_run_converges_on_a_clean_build(tmp_path, prefect):
    result = chaos.run(tmp_path, prefect, documents=8_000, faults=5, seed=1)
    assert set(+result.faults) == {"worker", "flow", "mongod"}
    assert (result.lost, result.duplicated, result.different, result.processes_left) == (0, 0, 0, 0)
