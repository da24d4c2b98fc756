"""The model's project, with runs in steps, checks, the cache, batches and a store that code reads.

Any event may come between two steps, and a chunk may be run twice or never.
`python -m tests.support.model_in_steps STEPS` gives a long run.
"""

import os
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from unittest import mock

from prefect_builders import BuildFailed, ConfigurationError
from prefect_builders.engine import dispatch
from prefect_builders.engine import run as engine_run
from prefect_builders.engine.modes import Decision, Mode
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.plan import StoredPlan
from prefect_builders.engine.steps.prechunk import prechunk, prechunk_next
from prefect_builders.engine.steps.process import process
from prefect_builders.errors import HeldBack
from prefect_builders.incremental.manifest.check_results import check_records_on
from tests.support import model
from tests.support.model import ROLES, results
from tests.support.model_with_feeds import FollowedProject

MOST_OPEN_RUNS = 3
UNLUCKY = 8


class Rate:
    """A factor that is read from a store each time that it is used."""

    def __init__(self, rates):
        self.rates = rates

    def __rmul__(self, number):
        return number * self.rates.query_one()["rate"]


def in_batches(kind):
    """A class of the same name, whose function takes batches."""
    one = kind.unary_function

    def batch_function(self, items, extras=None, **_):
        return [one(self, item, extras[n] if extras else ()) for n, item in enumerate(items)]

    members = {"batch_function": batch_function, "__module__": kind.__module__}
    return type(kind.__name__, kind.__bases__, members)


def nothing_unlucky(target):
    return not any(doc.get("out") in (UNLUCKY, [UNLUCKY]) for doc in target.query())


@dataclass
class OpenRun:
    """A run in steps that has not ended well.

    `clean` and `bad` are the clean build when it was planned, from `inputs`. The items whose inputs
    have changed since are `unsteady`: they may be right for any moment in between. The run is
    `excused` altogether once its target was edited by hand, or if it may have run other code.
    """

    role: str
    plan: StoredPlan
    code: tuple
    reads_rate: bool
    inputs: dict
    clean: dict
    bad: set
    unsteady: set = field(default_factory=set)
    excused: bool = False


class SteppedProject(FollowedProject):
    def __init__(self, make, code, seed):
        self.open_runs, self.extras = [], defaultdict(dict)
        self.rates = make(f"rates{seed}", key="k")
        self.rates.update({"k": 0, "rate": 2})
        super().__init__(make, code, seed)
        for _ in range(8):
            self.change_extra()

    def step(self):
        weights = {super().step: 40, self.plan_in_steps: 8, self.take_steps: 30}
        weights |= {self.change_extra: 5, self.change_rate: 4, self.prune: 1}
        weights |= {self.change_and_undo: 8}
        self.random.choices(list(weights), list(weights.values()))[0]()
        self.note_changes()

    def close(self):
        self.rates.close()
        super().close()

    # Events

    def change_extra(self):
        role, choice = self.role(), self.random.choice
        possible = {"checks": [nothing_unlucky], "build_mode": "one process", "rate": True}
        if role in ("scale", "rest", "repeat"):
            possible |= {"cache_on": ["slot", "a", "g"], "batch_size": choice([1, 2, 5])}
        name = choice(list(possible))
        if name == "rate":
            self.settings[role]["factor"] = Rate(self.rates)
        elif not self.extras[role].pop(name, None):
            self.extras[role][name] = possible[name]

    def change_rate(self):
        self.rates.update({"k": 0, "rate": self.random.choice([2, 3])})

    def change_and_undo(self):
        """An edit of the code or of the rate that is there only while something runs."""
        if not self.open_runs:
            return
        run, version, rate = (
            self.random.choice(self.open_runs),
            self.version,
            self.rates.query_one(),
        )
        self.random.choice([self.edit_code, self.change_rate])()
        self.note_changes()
        for _ in range(2):
            self.random.choice([self.run, self.plan_in_steps, self.take_steps])(run.role)
            self.note_changes()
        self.version = version
        if self.rates.query_one() != rate:
            self.rates.update(rate)
        self.note_changes()
        self.random.choice([self.run, self.plan_in_steps, self.take_steps])(run.role)

    def prune(self):
        if "cache_on" in self.extras[role := self.role()] and role in self.settled:
            self.try_step(role, lambda builder: builder.prune_cache())

    def write_by_hand(self):
        self.tamper(super().write_by_hand)

    def lose_documents(self):
        self.tamper(super().lose_documents)

    def edit_result(self):
        self.tamper(super().edit_result)

    def tamper(self, event):
        before = [self.documents(run.role) for run in self.open_runs]
        event()
        for run, documents in zip(self.open_runs, before, strict=True):
            run.excused |= documents != self.documents(run.role)

    # Whole runs

    def documents(self, role):
        return list(self.stores[ROLES[role][1]].query())

    def builder(self, role):
        builder = super().builder(role)
        vars(builder).update(self.extras[role])
        if "batch_size" in self.extras[role]:
            builder.__class__ = in_batches(type(builder))
        return builder

    def is_held(self, role):
        failed = any(record.failed for record in check_records_on(self.stores["scaled"]))
        return failed and role in ("total", "join")

    def run(self, role=None, renamed=False):
        role = role or self.role()
        if not self.is_held(role):
            super().run(role, renamed)
        else:
            before = self.documents(role)
            try:
                self.attempt(role, True)
                raise AssertionError(f"{role} was not held back")
            except HeldBack:
                assert self.documents(role) == before
            self.endings["held back"] += 1
            self.settled.discard(role)
        self.note_changes()

    def run_in_part(self):
        with suppress(HeldBack):
            super().run_in_part()

    def check(self, role, report, before, after, options):
        self.check_the_checks(role, report)
        if report.failed_checks and not (report.failed or report.failed_earlier):
            assert after == self.clean_build(role)[0], role
        else:
            super().check(role, report, before, after, options)

    def check_the_checks(self, role, report):
        target = self.stores[ROLES[role][1]]
        live = mock.Mock(query=lambda: filter(model.is_live, target.query()))
        if "checks" in self.extras[role] and (report.ok or report.checks):
            assert report.checks, report.summary()
            assert nothing_unlucky(live) != bool(report.failed_checks), report.summary()
        if report.failed_checks:
            assert any(record.failed for record in check_records_on(target))
            self.endings["failed checks"] += 1

    # Runs in steps

    @contextmanager
    def as_a_job(self):
        """A job works in this process, as workers would take most of the time to start."""
        here = mock.Mock(return_value=Decision(Mode.ONE_PROCESS, "the model says so"))
        sys.modules.update(self.code[self.version])
        with (
            mock.patch.dict(os.environ, {"OUTAGE": " ".join(map(str, self.outage))}),
            mock.patch.object(dispatch, "decide", here),
            mock.patch.object(engine_run, "decide", here),
        ):
            yield

    def try_step(self, role, call):
        """What the call gives for a builder of its own, or None. No step loses a good document."""
        before, result = self.documents(role), None
        with self.as_a_job():
            listed = self.as_a_file()
            try:
                result = call(listed[role])
            except BuildFailed:
                pass
            except (ConfigurationError, HeldBack):
                self.endings["steps refused"] += 1
                assert self.documents(role) == before
        target = self.stores[ROLES[role][1]]
        built = target.query({"_build": {"$exists": True}})
        self.once_built |= {(target.name, repr(doc[target.key])) for doc in built}
        return result

    def plan_in_steps(self, role=None):
        role = role or self.role()
        given = self.random.choice([{}] * 4 + [{"full": True}, {"retry_failed": False}])
        options = Options(chunks=self.random.randint(1, 3), workers=1, retries=0, **given)
        if plan := self.try_step(role, lambda builder: prechunk(builder, options)):
            reads = isinstance(self.settings[role]["factor"], Rate)
            inputs, code = self.inputs(role, reads), self.code_of(role)
            run = OpenRun(role, plan, code, reads, inputs, *self.clean_build(role))
            self.open_runs = [*self.open_runs, run][-MOST_OPEN_RUNS:]

    def take_steps(self, role=None):
        if not (runs := [run for run in self.open_runs if role in (None, run.role)]):
            return
        run, share = self.random.choice(runs), self.random.choice([0, 0.5, 1, 1])
        before = results(self.documents(run.role), run.role)
        for chunk in self.random.sample(range(1, run.plan.chunks + 1), run.plan.chunks):
            if self.random.random() < share:
                self.try_step(run.role, lambda b, n=chunk: process(b, run.plan.run, n))
        ending = self.random.choice([None, self.finalize, self.plan_next_phase])
        if ending:
            ending(run)
        if run.role != "words":  # whose documents mix items
            after = results(self.documents(run.role), run.role)
            lost = (before.keys() & run.clean.keys()) - after.keys() - run.unsteady
            assert not lost, (run.role, lost)

    def plan_next_phase(self, run):
        if run.plan.stage == run.plan.stages:
            self.finalize(run)
        else:
            following = self.try_step(run.role, lambda b: prechunk_next(b, run.plan.run))
            run.plan = following or run.plan

    def finalize(self, run):
        if not (report := self.try_step(run.role, lambda b: finalize(b, run.plan.run))):
            if self.random.random() < 0.5:  # or it may hold again, once an edit is undone
                self.open_runs.remove(run)
            return
        self.endings["green in steps" if report.ok else "red in steps"] += 1
        if not report.ok:
            return
        self.open_runs.remove(run)
        if run.excused or (run.role == "words" and run.unsteady):
            return
        self.check_the_checks(run.role, report)
        assert run.bad <= run.unsteady, (run.role, run.bad)
        after = results(self.documents(run.role), run.role)
        for item in (after.keys() | run.clean.keys()) - run.unsteady:
            assert after.get(item) == run.clean.get(item), (run.role, item, after, run.clean)

    def note_changes(self):
        """Only the data can excuse a run: its code and its query are those that it planned."""
        for run in self.open_runs:
            was, now = run.inputs, self.inputs(run.role, run.reads_rate)
            run.unsteady |= {item for item in {*was, *now} if was.get(item) != now.get(item)}
            if run.plan.whole and run.plan.stages == 1 and run.code != self.code_of(run.role):
                run.excused = True  # its one chunk is a whole run, of whatever code

    def code_of(self, role):
        return self.version, dict(self.settings[role]), dict(self.extras[role])

    def inputs(self, role, reads_rate):
        names, found = ROLES[role][0], defaultdict(list)
        rate = self.rates.query_one()["rate"] if reads_rate else None
        for name in names if role == "join" else [names]:
            for doc in filter(model.is_live, self.stores[name].query()):
                item = repr(doc["g"]) if role == "total" else doc["slot"]
                found[item].append([rate, *map(doc.get, ("slot", "a", "g", "active"))])
        return {item: sorted(docs, key=repr) for item, docs in found.items()}


if __name__ == "__main__":
    model.main(SteppedProject)
