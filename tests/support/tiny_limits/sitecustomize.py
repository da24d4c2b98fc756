"""Gives a worker process the limits of its test. `tests.support.tiny` puts it on the path."""

import json
import os

from prefect_builders import limits

vars(limits).update(json.loads(os.environ["TINY_LIMITS"]))
