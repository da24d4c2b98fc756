"""Turning any exception into one that can be pickled, logged and shown."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect_builders.errors import BuildersError, CodeError, InvalidDocument, TerminalError
from prefect_builders.stores.documents.decrypted import may_hold_decrypted_values
from prefect_builders.stores.secrets import redact

PACKAGE = str(Path(__file__).parents[1])
MAX_MESSAGE = 2_000
MAX_FRAMES = 12
WITHHELD = "its message is withheld, as it may quote an encrypted field. `run --pdb` shows it."

observers: list[Callable[[BaseException], None]] = []
"""They see each error that `user_traceback` describes, while its frames can still be examined."""


def _clean(text: str, limit: int) -> str:
    text = redact(text).encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else f"{text[:limit]}…"


def headline(error: BaseException) -> str:
    """The error as it may be stored and logged: without a message that may quote a secret field."""
    may_quote_values = isinstance(error, InvalidDocument) or not isinstance(error, BuildersError)
    if may_quote_values and may_hold_decrypted_values():
        return f"{type(error).__name__}: {WITHHELD}"
    return whole_headline(error)


def whole_headline(error: BaseException) -> str:
    """The error's type and message, without passwords and of bounded length."""
    kind = "" if isinstance(error, BuildersError) else f"{type(error).__name__}: "
    text = str(error)
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        # Its own text quotes the whole document, and this goes to Prefect.
        text = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return _clean(f"{kind}{text}".removesuffix(": "), MAX_MESSAGE)


def user_traceback(error: BaseException) -> str:
    """The traceback without this package's frames, which tell the user nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(PACKAGE + "/")]
    for observe in observers if theirs else ():
        observe(error)
    return _clean("".join(traceback.format_list(theirs[-MAX_FRAMES:])), 4 * MAX_MESSAGE)


def explain(error: BaseException) -> BuildersError:
    """The same fault as one of this package's errors, with its notes in the message."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, BuildersError) and not notes:
        return error
    message = ", ".join([headline(error), *(_clean(note, MAX_MESSAGE) for note in notes)])
    if isinstance(error, TerminalError):
        return TerminalError(message)
    return CodeError(f"{message}\n{user_traceback(error)}".rstrip())


@contextmanager
def explained() -> Iterator[None]:
    """Raise what `explain` makes of any error. The original may hold a password, so it goes."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        raise explain(error) from None
