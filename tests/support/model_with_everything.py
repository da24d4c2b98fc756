"""The model's project with tiny limits, call options and workers, and also a file and a clock.

`python -m tests.support.model_with_everything STEPS` gives a long run.
"""

import os
from unittest import mock

from tests.support import model
from tests.support.model_at_the_limits import ProjectAtTheLimits
from tests.support.model_with_time_and_files import ProjectInTime


class ProjectWithEverything(ProjectAtTheLimits, ProjectInTime):
    runs_on_workers = 0.01

    def launch(self, builder, **options):
        """A worker's `sitecustomize` sets its clock by the variable."""
        with mock.patch.dict(os.environ, MODEL_NOW=self.now.isoformat()):
            return super().launch(builder, **options)


if __name__ == "__main__":
    model.main(ProjectWithEverything)
