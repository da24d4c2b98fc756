"""The Prefect server dies, and comes back without its leases, while builds are running."""

import signal
import subprocess
from contextlib import closing

from tests.support.command import COMMAND
from tests.support.operating import Api, Project, poll
from tests.support.servers import PrefectServer

DOUBLED = {k: 2 * k for k in range(12)}
# Prefect would renew the lease only after 225 s.
HASTY = """
import sys
if leases := sys.modules.get("prefect.concurrency._leases"):
    leases._RENEWAL_FRACTION, leases._RENEWAL_RETRY_MAX_DELAY = 0.005, 0.1
"""
PIPELINE = """
second = Multiply(store("doubled"), store("quadrupled"))
second.name = "Second"
__builders__ = [__builder__, second]
"""


def test_a_command_finishes_without_the_server_and_a_deployed_run_outlives_a_restart(tmp_path):
    by_hand, served = (
        Project(tmp_path / "a", PIPELINE).fill(),
        Project(tmp_path / "b", HASTY).fill(),
    )
    for project in (by_hand, served):
        (project.folder / "hold").touch()
    with PrefectServer(tmp_path / "prefect") as server, closing(Api(server)) as api:
        service = served.service("prefect-builders", "serve", "shop.py", "--workers", "1")
        service.env["PREFECT_API_URL"] = server.api
        env = service.env.copy()
        service.env["PREFECT_CLIENT_MAX_RETRIES"] = "2"
        words = [COMMAND, "run", "shop.py", "--workers", "1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with (
            service,
            subprocess.Popen(words, cwd=by_hand.code, env=env, **pipes) as command,
        ):
            try:
                run = api.start(poll(lambda: api.deployment(f"{served.name}/shop"))["id"])
                poll(lambda: by_hand.seen() and served.seen())
                server.stop(signal.SIGKILL)
                (by_hand.folder / "hold").unlink()
                printed, noted = command.communicate(timeout=120)
                # Prefect's own runner gives up at the third poll that fails.
                poll(lambda: service.log.read_text().count("Waiting for it") > 3)
                poll(lambda: "carries on" in service.log.read_text())
            finally:
                command.kill()
                server.start()
            assert (command.returncode, noted.count("\n")) == (0, 1), noted
            assert "pipeline: 2 done" in printed
            assert "stopped answering" in noted
            assert by_hand.built("quadrupled") == {k: 4 * k for k in range(12)}

            (served.folder / "hold").unlink()
            api.completes(run)
            api.completes(api.start(api.deployment(f"{served.name}/shop")["id"]))
    assert served.built() == DOUBLED
