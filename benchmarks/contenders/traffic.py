"""The map-reduce of the flights example, by `run()`."""

import runpy
from pathlib import Path

from work import timed_run

if __name__ == "__main__":
    timed_run(runpy.run_path(Path(__file__).parents[2] / "examples" / "flights.py")["traffic"])
