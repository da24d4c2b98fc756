"""A target together with its side stores, as the unit that is staged, swapped and dropped."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.reads import file_log
from prefect_builders.incremental.streams import with_twins
from prefect_builders.releases.record import ReleaseRecord, Swap, read_record, save_record
from prefect_builders.stores import Store
from prefect_builders.stores.generations import LIVE, Generations, is_shared

_ABOUT_THE_BUILDER = (manifest.SUFFIX, file_log.SUFFIX)
"""The side stores that stay true if all the target's documents are left behind."""


def generations_of(store: Store) -> Generations[Any]:
    """Return a store's generations. Raise `ConfigurationError` if it can have none."""
    generations = store.generations()
    if generations is None:
        raise ConfigurationError(
            f"{store.name} cannot have releases, because no other collection can take its place in "
            "one step. Use a MongoStore or a SQLiteStore, or run without staging."
        )
    return generations


def key_rows(store: Store) -> Iterator[tuple[Any]]:
    """Yield a row for each key of a store, once and in order."""
    found = (keys for (keys,) in store.columns([store.key]))
    pages = ([(key,) for key in keys if key is not None] for keys in found)
    return with_twins(pages, lambda twins: twins[:1])


class ReleasedTarget:
    """A live target, with the record of its releases as it was last read or saved."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.record = read_record(store)

    @property
    def generations(self) -> Generations[Any]:
        return generations_of(self.store)

    def save(self, record: ReleaseRecord) -> None:
        """Store a changed `record`, unless another process has changed it."""
        self.record = save_record(self.store, record)

    def open(self, number: int) -> Store:
        """Return the store for one generation of the target. The caller closes it."""
        opened: Store = self.generations.open(number)
        return opened

    # Its parts

    def suffixes(self) -> list[str]:
        """Return the suffixes of the side stores of which each generation has its own."""
        found = {manifest.SUFFIX, *self.store.side_suffixes()}
        return sorted(suffix for suffix in found if not is_shared(suffix))

    def _side(self, suffix: str) -> Generations[Any]:
        return generations_of(self.store.side_store(suffix))

    def _parts(self) -> Iterator[tuple[str, Generations[Any]]]:
        """Yield the suffix and the generations of each part. The target's own suffix is empty.

        A copy that is made in this order is safe while a run writes. Its manifests claim no more
        than its documents hold, and it has the record of each file that those were built from.
        """
        suffixes = self.suffixes()
        yield from ((each, self._side(each)) for each in suffixes if _is_manifest(each))
        yield "", self.generations
        others = [each for each in suffixes if not _is_manifest(each)]
        others.sort(key=lambda each: each.endswith(file_log.SUFFIX))
        yield from ((each, self._side(each)) for each in others)

    def manifests(self, number: int = LIVE) -> dict[str, Store]:
        """Return a generation's manifests by their suffixes. A map-reduce's pairs have one too."""
        found = {}
        for suffix in filter(_is_manifest, self.suffixes()):
            owner_suffix, _, _ = suffix.rpartition(".")
            beside = self.store.side_store(owner_suffix) if owner_suffix else self.store
            live = beside.sibling(manifest.SUFFIX, manifest.KEY)
            found[suffix] = generations_of(live).open(number) if number != LIVE else live
        return found

    def has(self, number: int) -> bool:
        """Return whether the target itself exists in this generation."""
        return number in self.generations.numbers()

    # Making generations

    def reserve(self) -> int:
        """Give out a new number, in place of any that an earlier attempt has reserved."""
        number = max([self.record.last_number, *self.generations.numbers()]) + 1
        self.save(replace(self.record, last_number=number, reserved=number))
        return number

    def create(self, number: int, *, empty: bool) -> None:
        """Make a generation as a copy of the live one, or with only its builders' records."""
        for suffix, generations in self._parts():
            if not empty or suffix.endswith(_ABOUT_THE_BUILDER):
                generations.create(number, empty=False)
            elif not suffix:
                generations.create(number, empty=True)

    def keep_live(self, number: int) -> None:
        """Make sure that the live generation outlasts a swap, under this number."""
        for _, generations in self._parts():
            generations.keep_live(number)

    def add_missing_side_stores(self, number: int) -> list[str]:
        """Give a generation each side store that it lacks, so that all can be swapped alike."""
        suffixes = self.suffixes()
        for suffix in suffixes:
            side = self._side(suffix)
            if number not in side.numbers():
                side.create(number, empty=True)
        return suffixes

    # Swapping and dropping

    def swap_documents(self, swap: Swap) -> None:
        """Swap the target itself. This is the step that readers see."""
        self.generations.swap(swap.incoming, swap.outgoing)

    def swap_side_stores(self, swap: Swap) -> None:
        for suffix in swap.suffixes:
            self._side(suffix).swap(swap.incoming, swap.outgoing)

    def drop_unused(self) -> None:
        """Drop each generation that has no role."""
        found = [(generations, generations.numbers()) for _, generations in self._parts()]
        # The record is read last, so it knows of any generation that another process has begun.
        in_use = read_record(self.store).in_use
        for generations, numbers in found:
            for number in set(numbers) - in_use:
                generations.drop(number)

    def name_of(self, number: int) -> str:
        """Return what to call a generation in a message."""
        with closing(self.open(number)) as opened:
            return opened.name


def _is_manifest(suffix: str) -> bool:
    return suffix.endswith(manifest.SUFFIX)
