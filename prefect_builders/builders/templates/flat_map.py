"""Any number of target documents for each source document."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from prefect_builders.builders.base import grouper
from prefect_builders.builders.templates.group_key import group_key
from prefect_builders.builders.templates.map import MapBuilder, OneToOne
from prefect_builders.builders.templates.template import Template, as_fields, enclose
from prefect_builders.engine.report import Failure
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineage import Built, Expected, Result
from prefect_builders.incremental.source import Source
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document, get_path, order_key

ORIGIN = "_build.source"
PLANNED = [ORIGIN, marks.REVISION, marks.TAG, "_build.of"]
_as_text = group_key(["source", "n"], "")
_GENERATED = re.compile(r'^\{"source":')


def output_key(source_key: Any, number: int) -> str:
    if type(source_key) is int:  # the same text, several times sooner
        return f'{{"source":{source_key},"n":{number}}}'
    text: str = _as_text([source_key, number])
    return text


class OneToMany(OneToOne):
    """The keys here are the source's. Each output names its source and how many it gave.

    So a source counts as built only while all its outputs are there and agree, and a write cut
    short heals. A source with no output, or a failure, has a record in a store beside the target.
    """

    outputs_can_collide = True

    def __init__(self, source: Source, target: Any) -> None:
        super().__init__(source, target)
        self.records = self.target.sibling("_sources", target.key)

    def _is_ours(self, tag: str) -> bool:
        return tag.startswith(f"{marks.FORMAT}:{self.owner}")

    def built(self) -> Iterator[Built]:
        def rows_in(store: Store) -> Iterator[tuple[Any, ...]]:
            for sources, revisions, tags, counts in store.columns(PLANNED):
                ours = {tag for tag in set(tags) if tag and self._is_ours(tag)}
                rows = zip(map(order_key, sources), sources, revisions, tags, counts, strict=True)
                yield from (row for row in rows if row[3] in ours and row[1] is not None)

        found = rows_in(self.target)
        if self.records.query_one(properties=[marks.TAG]):
            found = heapq.merge(found, rows_in(self.records), key=itemgetter(0))
        for _, group in groupby(found, itemgetter(0)):
            rows = list(group)
            _, source, revision, tag, count = rows[0]
            yield source, revision if rows == rows[:1] * (count or 1) else None, tag

    def _made_from(self, keys: Sequence[Any], store: Store) -> Iterator[Document]:
        for page in grouper(keys, 5_000):
            wanted = set(map(order_key, page))
            for output in store.query({ORIGIN: {"$in": page}}, [store.key, ORIGIN, marks.TAG]):
                ours = self._is_ours(marks.tag_of(output))
                if ours and order_key(get_path(output, ORIGIN)) in wanted:
                    yield output

    def tags(self, keys: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        found = [*self._made_from(keys, self.target), *self._made_from(keys, self.records)]
        tags = {order_key(get_path(each, ORIGIN)): each[marks.FIELD] for each in found}
        return ((mark["source"], mark["tag"]) for mark in tags.values())

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        return iter(())

    def prepare(self) -> None:
        self.target.prepare(PLANNED)

    def outputs(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        if isinstance(processed, dict):  # a failure record
            return [{**processed, marks.FIELD: {**mark, "source": key}}]
        mark = {**mark, "source": key, "of": len(processed or ())}
        if not processed:
            return [{self.target.key: key, marks.FIELD: mark}]
        if len({order_key(self._key_of(output)) for output in processed}) < len(processed):
            raise InvalidDocument(f"two of its outputs have the same {self.target.key}")
        return [{**output, marks.FIELD: mark} for output in processed]

    def is_record(self, document: Document) -> bool:
        return not document[marks.FIELD].get("of")

    def record_row(self, key: Any, record: Document) -> Encoded:
        """Builders that share the target share its records too, so the key names the owner."""
        shared_key = output_key(key, 0) + self.owner
        return super().record_row(shared_key, enclose(record, {self.records.key: shared_key}))

    def write(self, results: Sequence[Result], put: Callable[[Sequence[Result]], None]) -> None:
        if any(result.record for result in results):
            self.records.prepare([ORIGIN])
        super().write(results, put)
        again = [result for result in results if not result.new]
        kept = {order_key(row.key) for result in again for row in result.rows}
        self._remove([result.key for result in again], kept)

    def delete(self, keys: Sequence[Any]) -> None:
        self._remove(keys, set())

    def _remove(self, sources: Sequence[Any], kept: set[Any]) -> None:
        for store in (self.target, self.records):
            old = map(self._key_of, self._made_from(sources, store))
            store.delete([key for key in old if order_key(key) not in kept])

    def overwritten(self, planned: Iterable[Expected]) -> Iterator[Failure]:
        """Two sources that give an output the same key overwrite each other."""
        chosen = {ORIGIN: {"$exists": True}, self.target.key: {"$not": _GENERATED}}
        if not (self.outputs_can_collide and self.target.query_one(chosen, [self.target.key])):
            return
        whole = (built for built in self.built() if built[1] is not None)
        broken = (
            wants[0] for wants, has in side_by_side(iter(planned), whole) if wants and not has
        )
        for keys in grouper(broken, 5_000):
            present = self.source.present(keys)
            for key in (key for key in keys if order_key(key) in present):
                yield Failure(key, f"another document's output has the same {self.target.key}")


class FlatMapBuilder(MapBuilder):
    """Stores each of the documents that `unary_function` yields for a source document.

    Outputs that a document no longer yields are removed. An output may give itself a key, which
    no other output may have. Otherwise its key is text such as `{"source":7,"n":0}`.
    The parameters are those of `MapBuilder`.
    """

    def build_lineage(self) -> OneToMany:
        source = Source(self.source, self.query, self.projection, self.compare_content)
        return OneToMany(source, self.target)

    def build_documents(self, result: Any, envelope: Document, started: float) -> list[Document]:
        if isinstance(result, Mapping):
            raise TypeError(
                "the function must yield dicts or return a list, and it returned a dict"
            )
        field, outputs = self.target.key, []
        for number, output in enumerate(result or ()):
            fields = as_fields(output)
            key = get_path(output if isinstance(output, dict) else fields, field)
            # An output that copies its source's fields has not chosen that key.
            if key is None or (field == self.source.key and key == envelope[field]):
                key = output_key(envelope[field], number)
            outputs.append(Template.build_documents(self, fields, envelope | {field: key}, started))
        return outputs
