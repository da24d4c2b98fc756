"""What releases leave in a builder's manifest record, to keep runs from undoing them.

Only the `releases` package writes the note. Runs read it, and save it as they find it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from prefect_builders.errors import ConfigurationError, HeldBack, Superseded
from prefect_builders.stores.documents.values import Document


class NeedsRelease(ConfigurationError):
    """A builder with `staged=True` has a new fingerprint, and was about to be built in place."""


def no_longer_staged(name: str) -> Superseded:
    """Return the error for a run whose staged target has been taken away."""
    return Superseded(f"another run has published or discarded the staged release of {name}.")


class Standing(StrEnum):
    """Why a version of a builder may not write the live target."""

    STAGED = "staged"
    REPLACED = "replaced"
    ROLLED_BACK = "rolled back"


@dataclass(frozen=True)
class BarredVersion:
    """A version of a builder that may not write the live target, and the reason for that.

    The last three fields are as in `Manifest`. `scope_digest` is empty if the version is barred
    with any sources and queries.
    """

    standing: Standing
    fingerprint: str
    logic_digest: str
    scope_digest: str = ""

    def matches(self, fingerprint: str, logic_digest: str, scope_digest: str) -> bool:
        has_the_code = (self.fingerprint, self.logic_digest) == (fingerprint, logic_digest)
        return has_the_code and self.scope_digest in ("", scope_digest)

    def refusal(self, name: str) -> Exception:
        """Return the error for a run of this version. `name` is the builder's."""
        if self.standing is Standing.STAGED:
            return ConfigurationError(
                f"this version of {name} is staged, so it is not built in place. Use `publish`, or "
                "discard the staged release with `rollback --staged`. Nothing was changed."
            )
        if self.standing is Standing.REPLACED:
            return Superseded(
                f"a release has replaced this version of {name}, so it stops, or it would undo "
                "that release. Run the published code. To go back to this version, use `rollback`, "
                "or `run --stage` and `publish`."
            )
        return Superseded(
            f"this version of {name} was rolled back, so it stops. Run the earlier code, or try "
            "this version again with `run --stage`."
        )


@dataclass(frozen=True)
class ReleaseNote:
    """What a builder's runs must know of its target's releases.

    Attributes
    ----------
    swapping : bool
        Whether a release is taking the target's place just now.
    barred : list of BarredVersion
        The versions of the builder that may not write the target.
    has_releases : bool
        Whether a release has ever been staged, so that one may be published at any moment.
    """

    swapping: bool = False
    barred: list[BarredVersion] = field(default_factory=list)
    has_releases: bool = False

    @classmethod
    def from_stored(cls, stored: Document) -> ReleaseNote:
        barred = [
            BarredVersion(**entry | {"standing": Standing(entry["standing"])})
            for entry in stored.get("barred", ())
        ]
        return cls(stored.get("swapping", False), barred, stored.get("has_releases", False))

    def refuse_during_swap(self, name: str) -> None:
        """Raise `HeldBack` while the target of the builder with this name is being swapped."""
        if self.swapping:
            raise HeldBack(
                f"{name} is held back while a release takes the place of its target. If that was "
                "cut short, finish it with `publish`, or undo it with `rollback`."
            )
