"""Every size limit set so low that a dozen documents cross it."""

import json
import os
import random
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from prefect_builders import limits

NAMES = [name for name in vars(limits) if name.isupper() and name != "MEGABYTE"]


@contextmanager
def tiny_limits(seed):
    """In this block, and in the workers that it starts. Seed 0 sets each limit to 1."""
    choice = random.Random(seed).choice
    values = {
        name: choice([1, 300, 2_000] if "BYTES" in name else [1, 2, 3, 7, 20]) if seed else 1
        for name in NAMES
    }
    path = [str(Path(__file__).with_name("tiny_limits")), os.environ.get("PYTHONPATH", "")]
    environment = {"TINY_LIMITS": json.dumps(values), "PYTHONPATH": os.pathsep.join(path)}
    with mock.patch.multiple(limits, **values), mock.patch.dict(os.environ, environment):
        yield
