"""Reading the command line. `make oldest` runs these with the lowest version of cyclopts too."""

import pytest

from prefect_builders.cli import _COMMANDS, app


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_has_help(name, capsys):
    app([name, "--help"], exit_on_error=False)
    assert f"prefect-builders {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("run job.py --full", {"full": True}),
        ("run job.py --chunks 3 --workers 2", {"chunks": 3, "workers": 2}),
        ("run job.py --max-failures 0.5 -vv", {"max_failures": 0.5, "verbose": 2}),
        ("plan job.py --full --no-retry-failed", {"full": True, "retry_failed": False}),
        ("watch job.py --poll 2", {"poll": 2.0}),
        ("serve job.py --chunks 3", {"chunks": 3}),
    ],
)
def test_options_arrive_as_values(words, meant):
    _, arguments, _ = app.parse_args(words.split(), exit_on_error=False)
    assert {name: arguments.kwargs[name] for name in meant} == meant
