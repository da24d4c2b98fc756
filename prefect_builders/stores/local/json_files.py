"""Reading and writing files of JSON documents."""

import bz2
import gzip
import json
import lzma
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import bson

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.documents.conversion import MAX_DEPTH
from prefect_builders.stores.documents.encoding import from_json_pairs
from prefect_builders.stores.documents.timestamps import to_exact_datetime
from prefect_builders.stores.documents.values import Document

MAX_FILE_BYTES = 512 * 2**20
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SPACE = re.compile(r"[ \t\r\n]*")
TEXT_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|\+(Infinity)')

# monty's spellings of plain values. Other objects stay dicts: reading data imports no code.
MONTY: dict[str, Callable[[Document], Any]] = {
    "datetime.datetime": to_exact_datetime,
    "bson.objectid.ObjectId": lambda d: bson.ObjectId(d["oid"]),
    "uuid.UUID": lambda d: uuid.UUID(d["string"]),
    "pathlib.Path": lambda d: d["string"],
    "numpy.array": lambda d: d if "complex" in d["dtype"] else d["data"],
}


def read_bytes(path: Path) -> bytes:
    """Return a file's content, decompressed if its name says so."""
    try:
        too_large = path.stat().st_size > MAX_FILE_BYTES
        with _opener(path)(path, "rb") as file:
            data: bytes = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StoreConfigurationError(f"cannot read {path}: {reason}") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise StoreConfigurationError(
            f"{path} holds more than {MAX_FILE_BYTES // 2**20} MB, the limit for one file. "
            "Load it into MongoDB or a SQLiteStore."
        )
    return data


def read_text(path: Path, encoding: str | None) -> str:
    """Return a file's text, decompressed if its name says so."""
    try:
        return read_bytes(path).decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StoreConfigurationError(
            f"{path}, line {line}: this is not {error.encoding} text. "
            "Save the file as UTF-8, or set encoding= on the store."
        ) from None
    except LookupError as error:
        raise StoreConfigurationError(f"cannot read {path}: {error}") from None


def parse(text: str, path: Path) -> Iterator[tuple[int, Document]]:
    """Yield each document of an array or of a series of objects, with its first line's number."""
    if "+Infinity" in text:  # As mongoexport wrote it before 4.2.
        text = TEXT_OR_INFINITY.sub(lambda found: found[1] or f" {found[2]}", text)
    line = 1
    counted = 0
    try:
        for start, value in _values(text):
            line += text.count("\n", counted, start)
            counted = start
            if not isinstance(value, dict):
                raise json.JSONDecodeError("a document must be a JSON object", text, start)
            yield line, value
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise StoreConfigurationError(f"{place}: {_explain(error)}") from None


def _explain(error: json.JSONDecodeError) -> str:
    """Reword a syntax error, and name the common mistakes."""
    ahead = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if not error.msg.startswith("Expecting"):
        return error.msg.removesuffix(" at")
    if ahead.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"JSON allows no comma before {ahead[0]!r}"
    if ahead.startswith(("#", "//", "/*")):
        return "JSON allows no comments"
    return f"{error.msg}, but found {repr(ahead) if ahead else 'the end'}"


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its offset, without decoding a whole array at once."""
    decoder = json.JSONDecoder(object_pairs_hook=_from_pairs)

    def skip(position: int) -> int:
        return SPACE.match(text, position).end()  # type: ignore[union-attr]

    def read(start: int) -> tuple[Any, int]:
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError:
            raise
        except ValueError as error:
            raise json.JSONDecodeError(str(error), text, start) from None
        except RecursionError:
            problem = f"the document is nested more than {MAX_DEPTH} levels deep"
            raise json.JSONDecodeError(problem, text, start) from None
        return value, skip(end)

    at = skip(0)
    if not text.startswith("[", at):
        while at < len(text):
            value, end = read(at)
            yield at, value
            at = end
        return
    at = skip(at + 1)
    more = not text.startswith("]", at)
    while more:
        value, end = read(at)
        yield at, value
        more = text.startswith(",", end)
        at = skip(end + 1) if more else end
    if not text.startswith("]", at):
        raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    if skip(at + 1) < len(text):
        raise json.JSONDecodeError("Extra data after the array", text, skip(at + 1))


def _from_pairs(pairs: list[tuple[str, Any]]) -> Any:
    """Decode one JSON object, which may spell a value in Extended JSON or in monty's way."""
    value = from_json_pairs(pairs)
    if type(value) is dict and "$regex" in value:  # In a query, this would be an operator.
        legacy = value.keys() == {"$regex", "$options"} and set(map(type, value.values())) == {str}
        return bson.Regex(value["$regex"], value["$options"]) if legacy else value
    if type(value) is not dict or "@class" not in value:
        return value
    name = f"{value.get('@module')}.{value['@class']}"
    try:
        return MONTY[name](value) if name in MONTY else value
    except (KeyError, TypeError, AttributeError, bson.errors.BSONError):
        raise ValueError(f"{str(value)[:80]} is not a valid {name}") from None


def is_lines(text: str, path: Path) -> bool:
    """Say whether a file is JSON Lines. One that does not show it goes by its name."""
    is_named_so = ".jsonl" in path.suffixes or ".ndjson" in path.suffixes
    if not text.strip():
        return is_named_so
    first_line_is_object = re.match(r"\s*\{.*\}[ \t\r]*\n", text) is not None
    return first_line_is_object or (is_named_so and text.lstrip().startswith("{"))


def write(path: Path, documents: Iterable[str], lines: bool, encoding: str | None) -> None:
    """Replace a file in one step, so that a kill leaves either the old one or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as raw:
            if path.exists():
                shutil.copymode(path, draft)
            with _opener(path)(draft, "wt", encoding=encoding or "utf-8") as file:
                file.writelines(_layout(documents, lines))
            os.fsync(raw.fileno())
        draft.replace(path)
    except (PermissionError, NotADirectoryError, FileExistsError, UnicodeError) as error:
        raise StoreConfigurationError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise StoreUnavailable(f"cannot write {path}: {error}") from None
    finally:
        if draft.exists():
            draft.unlink()


def _layout(documents: Iterable[str], lines: bool) -> Iterator[str]:
    if lines:
        yield from (f"{document}\n" for document in documents)
        return
    yield "["
    for position, document in enumerate(documents):
        yield f",\n{document}" if position else f"\n{document}"
    yield "\n]\n"


def _opener(path: Path) -> Callable[..., Any]:
    plain: Callable[..., Any] = open
    return OPENERS.get(path.suffix.lower(), plain)
