"""The outcome of a pipeline or a dataflow, and of each of its steps."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from prefect_builders.engine.report import Counts, Report


@dataclass(frozen=True)
class Step:
    """The outcome of one builder or node.

    Attributes
    ----------
    state : {"done", "failed", "skipped"}
    error : str
        Why it failed, or was skipped.
    report : Report or None
        A builder's own report.
    refused : bool
        Whether it failed for its usage or configuration.
    """

    state: Literal["done", "failed", "skipped"]
    error: str = ""
    report: Report | None = None
    seconds: float = 0.0
    refused: bool = False

    def summary(self, name: str) -> str:
        """Describe the outcome under the step's name."""
        if self.report:
            return replace(self.report, builder=name).summary()
        outcome = f"{self.state}: {self.error}" if self.error else f"done ({self.seconds:.1f} s)"
        return f"{name}: {outcome}"


@dataclass(frozen=True, kw_only=True)
class GraphReport(Report):
    """The `Report` of a pipeline or a dataflow: its builders' counts added up, and each `Step`."""

    steps: Mapping[str, Step] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, name: str, steps: Mapping[str, Step], seconds: float) -> Self:
        """Add up the steps' reports. Each step that is not done becomes an error."""
        total = sum((step.report for step in steps.values() if step.report), Counts())
        errors = [step.summary(node_id) for node_id, step in steps.items() if step.state != "done"]
        report = cls(builder=name, ok=not errors, seconds=seconds, steps=steps)
        return report + replace(total, errors=tuple(errors))

    @property
    def refused(self) -> bool:
        """Whether every step that started was refused, as happens for a query that is not valid."""
        started = [step for step in self.steps.values() if step.state != "skipped"]
        return bool(started) and all(step.refused for step in started)

    def summary(self) -> str:
        """Return the number of steps in each state, followed by a line for each step."""
        states = [step.state for step in self.steps.values()]
        counts = (f"{states.count(s)} {s}" for s in ("done", "failed", "skipped") if s in states)
        lines = (textwrap.indent(step.summary(name), "  ") for name, step in self.steps.items())
        head = f"{self.builder}: {', '.join(counts)} ({self.seconds:.1f} s)"
        return "\n".join(filter(None, [head, *lines, self.release]))
