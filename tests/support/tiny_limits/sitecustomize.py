"""Gives a worker process the limits and the clock of its test.

`tests.support.tiny` puts this file on the path.
"""

import json
import os
from datetime import datetime

from prefect_builders import limits
from prefect_builders.incremental import present

vars(limits).update(json.loads(os.environ["TINY_LIMITS"]))
if "MODEL_NOW" in os.environ:
    present.now = lambda: datetime.fromisoformat(os.environ["MODEL_NOW"])
