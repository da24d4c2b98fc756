"""Writing a batch of a template's results, so that one bad result costs one item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.messages import Receipt, Verdict
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental.lineage import Lineage, Result
from prefect_builders.stores.documents.encoding import Encoded, Refused, to_bson
from prefect_builders.stores.documents.values import Document, get_path
from prefect_builders.workers.faults import headline


class TemplateWriter:
    def __init__(
        self, builder: Template, lineage: Lineage, tell: Callable[[Receipt], None], last: bool
    ) -> None:
        self.builder, self.lineage, self.tell, self.last_attempt = builder, lineage, tell, last
        self.by_builder = attribute_use.overrides(builder, "update_targets")
        self._checked = False
        self.encode = self._weigh if self.by_builder else lineage.target.encode

    def _weigh(self, document: Document) -> Encoded:
        """A document need not be storable until the builder's own `update_targets` has had it."""
        key = get_path(document, self.lineage.target.key)
        with suppress(InvalidDocument):
            return Encoded(key, to_bson(document))
        return Encoded(key, b"")

    def store(self, results: Sequence[Result]) -> None:
        """Write a batch, and then tell the supervisor."""
        waits = [r for r in results if r.retryable and not self.last_attempt]
        postponed = {result.position: result.failure for result in waits if result.failure}
        results = [result for result in results if result.position not in postponed]
        verdicts: dict[int, Verdict] = {}
        self.lineage.write(results, lambda outputs: verdicts.update(self._put(outputs)))
        results = [result for result in results if result.position not in verdicts]
        failures = tuple(result.failure for result in results if result.failure)
        built = sum(1 for result in results if result.rows) - len(failures)
        counts = Counts() + Counts(built=built, failed=len(failures), failures=failures)
        done = [result.position for result in results]
        self.tell(Receipt(counts=counts, done=done, postponed=postponed, verdicts=verdicts))

    def _put(self, results: Sequence[Result]) -> dict[int, Verdict]:
        """Write results to the target, and condemn those that it refuses."""
        if self.by_builder:
            return self._put_through_builder(results)
        verdicts = {}
        for new in (True, False):
            owned = [(r.position, row) for r in results if r.new is new for row in r.rows]
            try:
                self.lineage.target.put([row for _, row in owned], new=new)
            except Refused as refused:
                for index, reason in refused.reasons.items():
                    verdicts[owned[index][0]] = Verdict.unstorable(reason)
        return verdicts

    def _put_through_builder(self, results: Sequence[Result]) -> dict[int, Verdict]:
        try:
            self.builder.update_targets([dict(doc) for r in results for doc in r.documents])
        except InvalidDocument as error:
            if not self.builder.idempotent:
                raise
            if len(results) == 1:
                return {results[0].position: Verdict.unstorable(headline(error))}
            half = len(results) // 2
            return self._put(results[:half]) | self._put(results[half:])
        else:
            self._check_marks(results)
        return {}

    def _check_marks(self, results: Sequence[Result]) -> None:
        if not self._checked and not any(
            tag for _, tag in self.lineage.tags([r.key for r in results])
        ):
            message = "update_targets does not keep the field _build, so every run rebuilds all."
            self.builder.logger.warning(message)
        self._checked = True
