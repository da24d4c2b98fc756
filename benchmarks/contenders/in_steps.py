"""Build `ours.py` in steps, as a job scheduler with one machine would: one after another."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("prefect-builders")


def step(name, *options):
    return subprocess.check_output([PROGRAM, "step", name, "ours.py", *options])


plan = json.loads(step("prechunk", "--chunks", "2", "--json"))
for chunk in range(1, plan["chunks"] + 1):
    step("process", "--run", plan["run"], "--chunk", str(chunk))
step("finalize", "--run", plan["run"])
