import pytest

from tests.support import model
from tests.support.model_in_steps import SteppedProject
from tests.support.model_with_feeds import FollowedProject, ForgetfulProject


@pytest.mark.parametrize(("kind", "steps"), [("sqlite", 500), ("mongo", 250)])
def test_a_run_is_green_and_right_or_loses_nothing(request, tmp_path, kind, steps):
    endings = model.live(request.getfixturevalue(kind), tmp_path, steps)
    assert set(endings) == {"green", "red", "refused"}


@pytest.mark.parametrize(
    ("kind", "project", "steps"),
    [
        ("sqlite", FollowedProject, 250),
        ("sqlite", ForgetfulProject, 250),
        ("replicated", ForgetfulProject, 80),
    ],
)
def test_so_it_is_with_feeds_and_lost_positions(request, tmp_path, kind, project, steps):
    first_seed = int(project is ForgetfulProject)
    endings = model.live(request.getfixturevalue(kind), tmp_path, steps, first_seed, project)
    assert endings["green"]
    assert endings["from feeds"]


@pytest.mark.parametrize(("kind", "steps"), [("sqlite", 250), ("replicated", 100)])
def test_so_it_is_in_steps_with_checks_and_the_cache(request, tmp_path, kind, steps):
    endings = model.live(request.getfixturevalue(kind), tmp_path, steps, 0, SteppedProject)
    assert {"green in steps", "red in steps", "steps refused"} <= set(endings)
