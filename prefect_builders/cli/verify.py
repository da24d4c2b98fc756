"""`prefect-builders verify`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import looking_into
from prefect_builders.engine.inspection import audit
from prefect_builders.engine.inspection.audit import Audit
from prefect_builders.engine.inspection.differences import FieldChange
from prefect_builders.engine.options import check_number
from prefect_builders.incremental.plan import show_key

_WORDS = {
    "differs": "differs",
    "missing": "is missing from the target",
    "extra": "is in the target, but no build gives it",
    "failed": "fails",
}


def verify(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    sample: int | None = None,
    limit: int = 20,
    as_json: arguments.AsJson = False,
) -> int:
    """Compute the documents again, and compare them with the target. Exit with 1 if any differ.

    Parameters
    ----------
    sample
        Compare only this many items of each builder, chosen at random.
    limit
        Show at most this many documents for each builder. 0 shows all.
    """
    check_number("sample", sample, least=1)
    check_number("limit", limit, least=0)
    found = []
    unbuilt = False
    with (
        looking_into(file, as_json, select, upstream, downstream) as builders,
        terminal.progress_bars() as show,
    ):
        templates = builders.require_templates()
        for name, builder in builders.by_name.items():
            if name not in templates:
                found.append(Audit(name, note="not verified, as it finds its own items"))
            elif builders.awaits_sources(name):
                found.append(Audit(name, note="not verified, as its source is yet to be built"))
                unbuilt = True
            else:
                found.append(replace(audit.verify(builder, sample, limit, show), builder=name))
    if as_json:
        terminal.say_json(found)
    else:
        for each in found:
            counts = each.note or f"{each.compared:,} compared, {each.differing:,} different"
            terminal.say("\n".join([f"{each.builder}: {counts}", *difference_lines(each, _WORDS)]))
    if more := sum(each.not_listed for each in found):
        terminal.note(f"{more:,} more not listed. Use --limit 0 for all.")
    return int(unbuilt or any(each.differing for each in found))


def difference_lines(found: Audit, words: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines that show an audit's differences.

    `words` say what each kind of difference means.
    """
    for each in found.differences:
        error = f": {each.error}" if each.error else ""
        yield f"  key {show_key(each.key)} {words[each.kind]}{error}"
        yield from (f"    {change_in_words(field)}" for field in each.fields)
        yield from ["    …"] * each.more_fields
    if found.skipped_update_targets:
        yield "  update_targets was not called, so the new values are those that it would be given"


def change_in_words(field: FieldChange) -> str:
    """Return a field's path with its two values, such as `total: 3 -> 4`."""
    stored = "(absent)" if field.change == "added" else show_key(field.stored)
    built = "(absent)" if field.change == "removed" else show_key(field.built)
    return f"{field.path}: {stored} -> {built}"
