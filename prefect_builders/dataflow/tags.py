"""How nodes are classified: by the library that they use, and by what they do."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class LibTag(StrEnum):
    """The libraries of the nodes that come with this package."""

    BASE = "Base"
    MONGODB = "MongoDB"
    PANDAS = "pandas"
    SKLEARN = "scikit-learn"
    OTHER = "Other"


class TypeTag(StrEnum):
    """What a node does."""

    INPUT = "Input"
    OUTPUT = "Output"
    TRANSFORMER = "Transformer"
    ESTIMATOR = "Estimator"
    BUILDER = "Builder"
    CUSTOM = "Custom"
    OTHER = "Other"


@dataclass(frozen=True, order=True)
class Tags:
    """A node's library and its kind of work.

    Parameters
    ----------
    library : LibTag or str
    type : TypeTag or str
        Any text makes a new tag, so another package needs no change to the enumerations.
    """

    library: str
    type: str
