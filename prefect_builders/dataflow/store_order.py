"""The order that follows from which stores and files each node reads and writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, permutations, product
from pathlib import Path
from typing import Any, NamedTuple

from prefect_builders.dataflow.node import Node
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.adapters.enriched.store import EnrichedStore

JSON = "json://"
MONGODB = "mongodb://"


class Link(NamedTuple):
    """The id of a node, the id of one that must wait for it, and the reason."""

    before: str
    after: str
    reason: str


def collections_of(stores: Iterable[Any]) -> dict[str, str]:
    """Map the identity of each collection behind these stores to a name to show."""
    found: dict[str, str] = {}
    for given in stores:
        store = as_store(given)
        if store.identity.startswith(JSON):  # one store may read several files
            paths = store.identity.removeprefix(JSON).split("|")
            found |= {JSON + path: store.name for path in paths}
        else:
            found[store.identity] = store.name
        if not isinstance(given, Store):
            found |= collections_of(inner_stores(given))
    return found


def inner_stores(store: Any) -> Iterator[Any]:
    """Yield the stores inside one of maggma's aliasing, sandbox or concatenating stores."""
    for name in ("store", "stores"):
        value = vars(store).get(name)
        candidates = value if isinstance(value, list | tuple) else [value]
        yield from filter(is_store, candidates)


def store_links(nodes: Sequence[Node]) -> Iterator[Link]:
    """Yield the links that follow from the stores that the nodes read and write.

    A reader follows every writer. Those that write one store go in the order given, even if they
    read it too.
    """
    reads = {node.node_id: collections_of(node._reads()) for node in nodes}
    writes = {node.node_id: collections_of(node._writes()) for node in nodes}
    for first, second in combinations(reads, 2):
        for collection, name in writes[first].items():
            if collection in writes[second]:
                yield Link(first, second, f"also writes {name}")
            elif collection in reads[second]:
                yield Link(first, second, name)
        for collection, name in writes[second].items():
            if collection in reads[first] and collection not in writes[first]:
                yield Link(second, first, name)
    yield from _field_links(nodes, reads, writes)


def _field_links(
    nodes: Sequence[Node], reads: dict[str, dict[str, str]], writes: dict[str, dict[str, str]]
) -> Iterator[Link]:
    """Yield the links from each enricher to the readers of its collection.

    Another enricher of that collection follows only if it uses the fields. A node that writes
    whole documents there does not follow, since the enricher reads them.
    """
    enriched = [
        (node.node_id, store)
        for node in nodes
        for store in node._writes()
        if isinstance(store, EnrichedStore)
    ]
    used = {(node_id, store.collection.identity): store.depends_on for node_id, store in enriched}
    for (writer, store), reader in product(enriched, reads):
        collection = store.collection.identity
        if collection not in reads[reader] or collection in writes[reader]:
            continue
        fields = used.get((reader, collection))
        if fields is None or fields.intersection(store.writes):
            yield Link(writer, reader, store.name)


def optional_links(nodes: Sequence[Node]) -> Iterator[Link]:
    """Yield the links that are left out if they would close a cycle.

    A dataflow may read a file and then replace it. Two host names may be those of one server,
    and waiting costs less than building from a collection that is about to change. Two builders
    may each have a check that refers to the other's target.
    """
    checked = {node.node_id: collections_of(node._checks_against()) for node in nodes}
    reads = {node.node_id: collections_of(node._reads()) for node in nodes}
    writes = {node.node_id: collections_of(node._writes()) for node in nodes}
    written = {collection for each in writes.values() for collection in each}
    for writer, reader in permutations(nodes, 2):
        before = writer.node_id
        after = reader.node_id
        for path, read in product(_paths(writer._writes_files()), _paths(reader._reads_files())):
            if path.is_relative_to(read):
                yield Link(before, after, path.name)
        unwritten = {_without_host(each) for each in reads[after].keys() - written}
        for collection, name in writes[before].items():
            if _without_host(collection) in unwritten:
                yield Link(before, after, f"perhaps {name}")
            if collection in checked[after]:
                yield Link(before, after, name)


def _paths(given: Iterable[Any]) -> list[Path]:
    return [Path(path).expanduser().resolve() for path in given]


def _without_host(identity: str) -> str:
    return identity.split("/", 3)[-1] if identity.startswith(MONGODB) else identity
