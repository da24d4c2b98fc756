"""Describing any exception as text that is safe to pickle, log and show.

A user's exception may not survive pickling, and its message may hold a password or a document. A
*headline* is an error's type and message, and comes in three forms. `whole_headline` leaves out
passwords. `headline` also withholds a message that may quote an encrypted field. `public_headline`
also withholds it under `error_details=False`.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect_builders import withholding
from prefect_builders.errors import BuildersError, CodeError, InvalidDocument, TerminalError
from prefect_builders.stores.documents.decrypted import may_hold_decrypted_values
from prefect_builders.stores.secrets import redact

PACKAGE = str(Path(__file__).parents[1])
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 8_000
MAX_FRAMES = 12
WITHHELD = "its message is withheld, as it may quote an encrypted field. `run --pdb` shows it."
_QUOTED_INPUT = re.compile(r"input_value=.*?, (?=input_type=)", re.DOTALL)
"""Pydantic's own text has this, and other errors often quote that text."""
_FIELD_NAME = re.compile(r"[\w\[\]-]+")

observers: list[Callable[[BaseException], None]] = []
"""Functions that see each error that `user_traceback` describes, while it still has its frames."""


def _clean(text: str, limit: int) -> str:
    """Return the text without passwords or characters that cannot be stored, and cut to length."""
    text = redact(text).encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else f"{text[:limit]}…"


def headline(error: BaseException) -> str:
    """Describe an error for storing and logging, without a message that may quote a secret."""
    if _may_quote_values(error) and may_hold_decrypted_values():
        return f"{type(error).__name__}: {WITHHELD}"
    return whole_headline(error)


def public_headline(error: BaseException) -> str:
    """Describe an error for a log or a report, with no message under `error_details=False`."""
    if _may_quote_values(error) and withholding.is_withholding():
        return f"{type(error).__name__}: {withholding.WITHHELD}"
    return headline(error)


def _may_quote_values(error: BaseException) -> bool:
    """Say whether the error's message may hold the user's data. Most of our own do not."""
    return isinstance(error, InvalidDocument) or not isinstance(error, BuildersError)


def whole_headline(error: BaseException) -> str:
    """Return the error's type and message, without passwords and of bounded length."""
    kind = "" if isinstance(error, BuildersError) else f"{type(error).__name__}: "
    text = _QUOTED_INPUT.sub("", str(error))
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        # Pydantic's own text quotes the whole document, and this text goes to Prefect.
        text = "; ".join(_pydantic_problem(problem) for problem in error.errors())
    return _clean(f"{kind}{text}".removesuffix(": "), MAX_MESSAGE)


def _pydantic_problem(problem: Mapping[str, Any]) -> str:
    """Describe one problem, without the keys of a dict or the tag of a union, which are values."""
    parts = [str(part) for part in problem["loc"]]
    path = ".".join(part if _FIELD_NAME.fullmatch(part) else "…" for part in parts)
    message = problem["msg"]
    if tag := problem.get("ctx", {}).get("tag"):
        message = message.replace(f"'{tag}' ", "", 1)
    return f"{path}: {message}"


def user_traceback(error: BaseException) -> str:
    """Return the traceback without this package's frames, which tell the user nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    users_frames = [frame for frame in frames if not frame.filename.startswith(PACKAGE + "/")]
    if users_frames:
        for observe in observers:
            observe(error)
    lines = traceback.format_list(users_frames[-MAX_FRAMES:])
    return _clean("".join(lines), MAX_TRACEBACK)


def explain(error: BaseException) -> BuildersError:
    """Return the same fault as one of this package's errors, with its notes in the message."""
    notes = getattr(error, "__notes__", [])
    is_withheld = withholding.is_withholding() and _may_quote_values(error)
    if isinstance(error, BuildersError) and not (notes or is_withheld):
        return error
    message = public_headline(error)
    if not is_withheld:
        message = ", ".join([message, *(_clean(note, MAX_MESSAGE) for note in notes)])
    if isinstance(error, TerminalError):
        return TerminalError(message)
    frames = user_traceback(error)
    if is_withheld:
        _, frames = withholding.without_details(message, frames)
    return CodeError(f"{message}\n{frames}".rstrip())


@contextmanager
def explained() -> Iterator[None]:
    """Raise `explain(error)` in place of any error. The original may hold a password."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        raise explain(error) from None
