from tests.support import model
from tests.support.model_on_sinks import ProjectOnSinks


def test_sinks_are_right_after_each_green_run_whatever_broke_off_before(sqlite, tmp_path):
    endings = model.live(sqlite, tmp_path, 250, project=ProjectOnSinks)
    assert {"green", "red", "broken off"} <= set(endings)
