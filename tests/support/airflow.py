"""Real Airflow in an environment of its own, since it cannot share Prefect's."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

from tests.support.command import command
from tests.support.servers import BIN

AIRFLOW = "apache-airflow-core==3.3.2"


class Airflow:
    def __init__(self, folder):
        self.home, self.program = folder / "home", folder / "environment" / "bin" / "airflow"
        (self.home / "dags").mkdir(parents=True)
        environment = self.program.parents[1]
        install = ["pip", "install", "--python", environment, AIRFLOW]
        for step in (["venv", "--python", sys.executable, environment], install):
            subprocess.run([BIN / "uv", "-q", *step], check=True)
        done = self.call("db", "migrate")
        assert done.returncode == 0, done.stdout + done.stderr

    def call(self, *arguments):
        env = {"AIRFLOW_HOME": str(self.home), "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
        return command(*arguments, env=env, cwd=self.home, program=self.program)

    def add(self, name, *arguments, cwd):
        printed = command("airflow", "--name", name, *arguments, cwd=cwd)
        assert printed.returncode == 0, printed.stderr
        (self.home / "dags" / f"{name}.py").write_text(printed.stdout)

    def test(self, name):
        done = self.call("dags", "test", name)
        return done.returncode, done.stdout + done.stderr

    def python(self, name, code, settings=None):
        """Start Airflow's Python on a DAG's file, with this code after it."""
        text = (self.home / "dags" / f"{name}.py").read_text()
        (script := self.home / f"{name}.py").write_text(f"{text}\n{code}\n")
        env = os.environ | {"AIRFLOW_HOME": str(self.home)} | (settings or {})
        words = [self.program.with_name("python"), script]
        return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True)

    def ask(self, query, *values):
        with closing(sqlite3.connect(self.home / "airflow.db")) as database:
            return database.execute(query, values).fetchall()
