"""The model's project with releases, which are staged, published, rolled back and killed.

A reader looks at the targets before each write of a release. It must see a target as it was, or as
a clean build gives it. `python -m tests.support.model_with_releases STEPS` gives a long run.
"""

import copy
import os
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.dataflow import Pipeline
from prefect_builders.errors import Superseded
from prefect_builders.releases.record import read_record
from tests.support import model
from tests.support.kills import killed_after
from tests.support.model_with_feeds import FollowedProject

NEVER = 10**6
TARGETS = dict.fromkeys(target for _, target in model.ROLES.values())
EXPECTED_REFUSALS = ("has not been staged", "no staged release", "--take-over")


class Barred(Exception):
    """A release has kept a version from being built in place."""


class ReleasedProject(FollowedProject):
    compares_plans = 0.1

    def prepare(self, make, seed):
        self.staged_code = None
        self.previous = {}
        """For each target of the last release, the results that it held before."""

    def step(self):
        weights = {super().step: 40, self.stage: 3, self.publish: 3, self.roll_back: 2}
        weights[self.discard] = 0.5
        self.random.choices(list(weights), list(weights.values()))[0]()

    # Runs in place

    def attempt(self, role, from_file, **options):
        try:
            return super().attempt(role, from_file, **options)
        except Superseded as error:
            raise Barred from error
        except ConfigurationError as error:
            if "is staged" in str(error):
                raise Barred from error
            raise

    def run(self, role=None, renamed=False):
        before = self.seen()
        try:
            super().run(role, renamed)
        except Barred:
            self.endings["barred"] += 1
            assert self.seen() == before
            if self.random.random() < 0.5:
                self.stage(edits=0)
                self.publish()

    def run_in_part(self):
        with suppress(Barred):
            super().run_in_part()

    # Releases

    def seen(self):
        """What a reader sees of each role's results."""
        targets = {role: self.stores[target] for role, (_, target) in model.ROLES.items()}
        return {role: model.results(store.query(), role) for role, store in targets.items()}

    def records(self):
        return {name: read_record(self.stores[name]) for name in TARGETS}

    def roles_of(self, targets):
        return [role for role, (_, target) in model.ROLES.items() if target in targets]

    @contextmanager
    def pipeline(self):
        sys.modules.update(self.code[self.version])
        path = [str(Path(sys.modules["model_helpers"].__file__).parent), *sys.path]
        environment = {"OUTAGE": " ".join(map(str, self.outage))}
        with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "path", path):
            yield Pipeline(self.builder(role) for role in model.ROLES)

    def writes_until_a_kill(self, most):
        return self.random.randrange(1, most) if self.random.random() < 0.4 else NEVER

    def stage(self, edits=0.7):
        if self.random.random() < edits:
            self.edit_code()
        before = self.seen()

        def reader():
            assert self.seen() == before

        with (
            self.pipeline() as pipeline,
            killed_after(self.writes_until_a_kill(80), reader) as kill,
        ):
            pipeline.run(stage=True, take_over=True)
            self.staged_code = self.version, copy.deepcopy(self.settings)
        reader()
        self.endings["staging killed" if kill.happened else "staged"] += 1

    def publish(self):
        if self.staged_code and self.random.random() < 0.9:
            self.version, self.settings = copy.deepcopy(self.staged_code)
            self.settled.clear()
        records = self.records()
        staged = [name for name, record in records.items() if record.staged]
        before = self.seen()

        def reader():
            now = self.seen()
            for role in self.roles_of(staged):
                if now[role] != before[role]:
                    assert (now[role], set()) == self.clean_build(role), role

        report = None
        with self.pipeline() as pipeline:
            try:
                with killed_after(self.writes_until_a_kill(160), reader) as kill:
                    report = pipeline.publish(take_over=True)
            except ConfigurationError as error:
                assert any(each in str(error) for each in EXPECTED_REFUSALS), error  # noqa: PT017
                self.endings["publishing refused"] += 1
                return
            if any(record.is_publishing for record in self.records().values()):
                assert kill.happened
                if self.random.random() < 0.5:
                    self.undo(pipeline, staged, before)
                    return
                self.endings["publishing finished"] += 1
                with killed_after(NEVER, reader):
                    report = pipeline.publish(take_over=True)
        self.check_published(report, staged, records, before)

    def undo(self, pipeline, staged, before):
        self.endings["publishing undone"] += 1
        pipeline.rollback()
        self.previous = {}
        now = self.seen()
        for role in self.roles_of(staged):
            assert now[role] == before[role] or not before[role], role
        self.note_built()

    def check_published(self, report, staged, records, before):
        now = self.records()
        published = [name for name in staged if now[name].published != records[name].published]
        assert published in ([], staged)
        self.note_built()
        if published:
            kept = [name for name in published if now[name].previous]
            self.previous = {role: before[role] for role in self.roles_of(kept)}
        else:
            assert not (report and report.ok)
            assert all(self.seen()[role] == before[role] for role in self.roles_of(staged))
        if report:
            self.endings["published" if report.ok else "publishing red"] += 1
        if report and report.ok:
            for role in model.ROLES:
                assert (self.seen()[role], set()) == self.clean_build(role), role
                self.check_what_readers_see(role)

    def note_built(self):
        for store in (self.stores[name] for name in TARGETS):
            built = store.query({"_build": {"$exists": True}})
            self.once_built |= {(store.name, repr(doc[store.key])) for doc in built}

    def slots_for(self, role):
        query = None if role == "join" else self.query(role)
        return {doc["slot"] for doc in self.stores["source"].query(query)}

    def items_with_sources(self, role):
        """The items that are no orphans, even once each builder upstream has run."""
        if role != "total":
            return self.slots_for(role)
        scaled = filter(model.is_live, self.stores["scaled"].query(self.query(role)))
        return {
            repr(doc["g"])
            for doc in scaled
            if doc["slot"] in self.slots_for(doc.get("by", "scale"))
        }

    def previous_but_hand_made(self, role):
        """The role's previous results, less those whose keys hand-made documents have taken."""
        target = self.stores[model.ROLES[role][1]]
        by_hand = target.query({"_build": None})
        ids = {repr(doc.get(target.key)): doc["_id"] for doc in by_hand}
        with closing(target.generations().open(read_record(target).previous)) as previous:
            documents = list(previous.query())
        staying = [
            doc for doc in documents if ids.get(repr(doc.get(target.key)), doc["_id"]) == doc["_id"]
        ]
        results = copy.deepcopy(self.previous[role])
        for item, values in model.results(documents, role).items():
            remaining = model.results(staying, role).get(item)
            if remaining is None:
                results.pop(item, None)
            elif remaining != values:
                results[item] = remaining
        return results

    def roll_back(self):
        if not self.previous:
            return
        before = self.seen()
        keepers = [role for role in self.previous if self.settings[role]["delete_orphans"] is False]
        with_sources = {role: self.items_with_sources(role) for role in keepers if role != "words"}

        expected = before | {role: self.previous_but_hand_made(role) for role in self.previous}

        def is_rolled_back(role, results):
            """Only an orphan that is kept may stay as it was, instead of going back."""
            previous = expected[role]
            for item in results.keys() | previous.keys():
                is_kept = role in with_sources and item not in with_sources[role]
                stays = is_kept and results.get(item) == before[role].get(item)
                if not (stays or results.get(item) == previous.get(item)):
                    return False
            return True

        def reader():
            for role, results in self.seen().items():
                assert results == before[role] or is_rolled_back(role, results), role

        with self.pipeline() as pipeline:
            if any(record.staged for record in self.records().values()):
                with pytest.raises(ConfigurationError, match="is not published"):
                    pipeline.rollback()
                pipeline.rollback(staged=True)
            with killed_after(self.writes_until_a_kill(80), reader) as kill:
                pipeline.rollback()
            if kill.happened:
                pipeline.rollback()
        for role, results in self.seen().items():
            assert is_rolled_back(role, results), role
        self.previous = {}
        self.settled.clear()
        self.endings["rolled back"] += 1

    def discard(self):
        if any(record.staged for record in self.records().values()):
            before = self.seen()
            with self.pipeline() as pipeline:
                pipeline.rollback(staged=True)
            assert self.seen() == before


if __name__ == "__main__":
    model.main(ReleasedProject)
