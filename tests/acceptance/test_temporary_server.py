"""The command with no Prefect API, as in the README's first run."""

from tests.support.command import command
from tests.support.servers import ROOT

EXAMPLE = ROOT / "examples" / "resupply.py"
# Whether the real server complains as it stops depends on timing. With this, it always does.
NOISY_EXIT = """
import signal, sys

def complain(*_):
    print("Traceback from the server", file=sys.stderr, flush=True)
    print("Traceback from the server", flush=True)
    sys.exit()

if "uvicorn" in sys.orig_argv:
    signal.signal(signal.SIGTERM, complain)  # uvicorn passes the signal on after its shutdown
    print("The server starts", file=sys.stderr, flush=True)
"""


def run(folder, **env):
    env |= {"PREFECT_API_URL": "", "PREFECT_HOME": str(folder / "home")}
    return command("run", EXAMPLE, cwd=folder, env=env)


def test_what_the_server_prints_goes_to_its_log(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOISY_EXIT)
    done = run(tmp_path, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout[:17]) == (0, "Resupply: 2 built")
    assert [len(text.splitlines()) for text in (done.stdout, done.stderr)] == [1, 1]
    assert "The server starts" in (tmp_path / "home" / "temporary-server.log").read_text()


def test_a_log_that_cannot_be_written_is_reported_plainly(tmp_path):
    (tmp_path / "home" / "temporary-server.log").mkdir(parents=True)
    done = run(tmp_path)
    assert done.returncode == 2
    assert "did not start" in done.stderr
    assert "Traceback" not in done.stderr
