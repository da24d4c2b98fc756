"""What the chaos runs of a watch share: the watch itself, the order of faults, and the audits."""

import argparse
import random
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psutil
from pymongo.errors import PyMongoError

from tests.support.servers import BIN

EDITS_PER_SECOND = 20
PATIENCE_SECONDS = 180


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    edits: int = 0
    audits: int = 0
    wrong: Counter = field(default_factory=Counter)
    """Documents that were lost, duplicated, different or left over, in all audits together."""


class Editor(ABC):
    """Edits a source from a thread, inside a `with` block. Hold `turn` to make it pause."""

    def __init__(self, source, documents, seed):
        self.source = source
        self.documents = documents
        self.chance = random.Random(seed)
        self.turn = threading.Lock()
        self.edits = 0
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor()

    @abstractmethod
    def edit(self):
        """Make one edit."""

    def __enter__(self):
        self._editing = self._threads.submit(self._keep_editing)
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._threads.shutdown()
        self._editing.result()

    def _keep_editing(self):
        while not self._stopped.wait(1 / EDITS_PER_SECOND):
            with self.turn:
                self.edit()


class Chaos(ABC):
    """Runs a watch of `job.py` inside a `with` block. A subclass has the faults and the judge."""

    def __init__(self, folder, job):
        self.folder = folder
        (folder / "job.py").write_text(job)

    @abstractmethod
    def strike(self, fault):
        """Cause one fault."""

    @abstractmethod
    def compare(self):
        """Count how the targets differ from what the source, as it is now, should give."""

    def __enter__(self):
        self.watch = self.start("watch")
        return self

    def __exit__(self, *_):
        self._kill_watch()

    def start(self, verb):
        command = [BIN / "prefect-builders", verb, "job.py", "--local", "--workers", "1"]
        command += ["--retry-delay", "0.2"]
        with (self.folder / "log").open("ab") as log:
            return psutil.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def end_of_log(self):
        return (self.folder / "log").read_text()[-3000:]

    def restart_watch(self):
        self._kill_watch()
        self.watch = self.start("watch")

    def _kill_watch(self):
        assert self.watch.poll() is None, f"it ended:\n{self.end_of_log()}"
        kill(self.watch)

    def workers(self):
        """Return the watch's living workers, or none if one ends during the search."""
        with suppress(psutil.NoSuchProcess):
            return [each for each in self.watch.children() if each.status() != psutil.STATUS_ZOMBIE]
        return []

    def audit(self):
        """Return what is still wrong once the watch has had ample time."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(PyMongoError):
                if not self.compare():
                    return Counter()
            time.sleep(0.2)
        return self.compare()

    def endure(self, faults, editor, faults_per_audit, show, seconds_before_audit=0):
        """Cause the faults in their order, and audit the targets now and then."""
        result = Result()
        for number, fault in enumerate(faults, 1):
            self.strike(fault)
            result.faults[fault] += 1
            if number % faults_per_audit == 0 or number == len(faults):
                time.sleep(seconds_before_audit)
                with editor.turn:  # A later fault would hide a missed change, by causing a scan.
                    result.wrong += self.audit()
                result.audits += 1
                result.edits = editor.edits
                show(result)
        return result


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


def kill_all(workers):
    """Return whether any of these processes was still there to be killed."""
    has_killed = False
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
            has_killed = True
    return has_killed


def shuffled(shares, count, seed):
    """Return so many faults in these shares. Even a short list has every kind, if it can."""
    every_kind_first = [*shares, *(Counter(shares) - Counter(list(shares))).elements()]
    faults = (every_kind_first * count)[:count]
    random.Random(seed).shuffle(faults)
    return faults


def differences(found, right):
    """Count how pairs of a key and a value differ from the dict of right ones."""
    held = dict(found)
    wrong = Counter()
    wrong["lost"] = len(right.keys() - held.keys())
    wrong["left over"] = len(held.keys() - right.keys())
    wrong["duplicated"] = len(found) - len(held)
    wrong["different"] = sum(held[key] != right[key] for key in held.keys() & right.keys())
    return +wrong


def main(run, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--documents", type=int, default=2_000)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="keep the log and MongoDB's files here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or temporary
        result = run(folder, options.documents, options.faults, options.seed, _show)
    raise SystemExit(bool(result.wrong))


def _show(result):
    print(time.strftime("%H:%M:%S"), result, flush=True)
