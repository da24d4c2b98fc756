"""The model's project with a sink for each target, which loses replies and is tampered with.

The model judges the copies in each sink's state. After each green run, the sink must equal those.
`python -m tests.support.model_on_sinks STEPS` gives a long run.
"""

from contextlib import suppress

from prefect_builders.errors import StoreUnavailable
from prefect_builders.stores import Sink, as_store
from tests.support import model

BOOKKEEPING = {"_id", "_build", "_bt", "_process_time", "_members"}


class Service:
    """A dict. After `writes_left` more writes, it carries out part of the next and breaks off."""

    def __init__(self, key, chance):
        self.key = key
        self.chance = chance
        self.rows = {}
        self.writes_left = None

    def upsert(self, documents):
        for document in self.until_the_fault(documents):
            self.rows[repr(document[self.key])] = document

    def delete(self, keys):
        for key in self.until_the_fault(keys):
            self.rows.pop(repr(key), None)

    def until_the_fault(self, batch):
        if self.writes_left == 0:
            yield from batch[: self.chance.randint(0, len(batch))]
            raise StoreUnavailable("the connection broke")
        if self.writes_left:
            self.writes_left -= 1
        yield from batch


class ProjectOnSinks(model.Project):
    def __init__(self, make, code, seed):
        self.services = {}
        self.readable = set()

        def store_or_sink(name, key):
            store = make(name, key=key)
            name = name.removesuffix(str(seed))
            if name == "source":
                return store
            service = self.services[name] = Service(key, self.random)
            if self.random.random() < 0.5:
                self.readable.add(name)
            read = (lambda: list(service.rows.values())) if name in self.readable else None
            sink = as_store(Sink(service.upsert, service.delete, key=key, state=store, read=read))
            if read is None:
                sink.claim(take_over=True)  # This declares that it is empty.
            return sink

        super().__init__(store_or_sink, code, seed)

    def step(self):
        weights = {super().step: 85, self.run_into_a_fault: 12, self.lose_rows: 3}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def write_by_hand(self):
        """A sink holds only its builders' rows."""

    def lose_rows(self):
        if self.readable:
            rows = self.services[self.random.choice(sorted(self.readable))].rows
            for key in self.random.sample(list(rows), len(rows) // 2):
                del rows[key]

    def run_into_a_fault(self):
        """The source is changed for one run that breaks off, and is then put back."""
        role = self.role()
        if role not in self.settled:
            return
        source = self.stores["source"]
        before = list(source.query())
        self.write()
        self.delete()
        service = self.services[model.ROLES[role][1]]
        service.writes_left = self.random.randrange(2)
        try:
            with suppress(model.ConfigurationError):
                self.attempt(role, from_file=True)
        except StoreUnavailable:
            self.endings["broken off"] += 1
        service.writes_left = None
        source.remove_docs({})
        source.update(before)

    def launch(self, builder, **options):
        self.is_full = options.get("full")
        return super().launch(builder, **options)

    def check_no_needless_write(self, role, before):
        """A full rebuild sends every row, as nothing else mends a sink that cannot be read."""
        if not self.is_full:
            super().check_no_needless_write(role, before)

    def check_what_readers_see(self, role):
        super().check_what_readers_see(role)
        name = model.ROLES[role][1]
        store = self.stores[name]
        copies = {
            repr(copy[store.key]): {f: v for f, v in copy.items() if f not in BOOKKEEPING}
            for copy in store.query()
        }
        assert self.services[name].rows == copies, role


if __name__ == "__main__":
    model.main(ProjectOnSinks)
