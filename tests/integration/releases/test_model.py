from tests.support import model
from tests.support.model_with_releases import ReleasedProject


def test_a_reader_sees_only_whole_releases_through_random_events(sqlite, tmp_path):
    endings = model.live(sqlite, tmp_path, 90, project=ReleasedProject)
    assert endings["published"]
    assert endings["barred"]
