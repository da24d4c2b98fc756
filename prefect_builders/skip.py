"""`SKIP`: what a function returns for an item that is to have no document."""

from typing import Final, final


@final
class Skip:
    """The type of `SKIP`. Like None, `SKIP` is false, and every copy of it is the same object."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> str:
        return "SKIP"

    def __repr__(self) -> str:
        return "SKIP"


SKIP: Final = Skip()
"""Return this from a template's function for "no document". An earlier one is removed."""
