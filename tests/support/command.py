"""The installed `prefect-builders` command, as a user runs it."""

import os
import subprocess

from tests.support.servers import BIN

COMMAND = BIN / "prefect-builders"


def command(*arguments, cwd=None, env=None, program=COMMAND):
    return subprocess.run(
        [program, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        check=False,
    )
