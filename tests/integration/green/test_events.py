import pytest

from tests.support import model


@pytest.mark.parametrize(("kind", "steps"), [("sqlite", 750), ("mongo", 500)])
def test_a_run_is_green_and_right_or_loses_nothing(request, tmp_path, kind, steps):
    endings = model.live(request.getfixturevalue(kind), tmp_path, steps)
    assert set(endings) == {"green", "red", "refused"}
