"""What `phenocourse inspect` prints."""

from typing import TYPE_CHECKING, Any

from phenocourse.cli.printing import print_table, value_text
from phenocourse.errors import listing

if TYPE_CHECKING:
    from phenocourse.formats.inspection import Inspection
    from phenocourse.formats.proposal import Proposal

_MOST_FEATURES, _MOST_DOUBTS = 40, 25


def print_proposal(proposal: Proposal) -> None:
    print(f"Columns, in the first {proposal.lines:,} lines")
    lines = (
        [c["name"], c["kind"], f"{c['distinct']:,}", _share(c["missing"]), c["examples"]]
        for c in proposal.columns
    )
    print_table(["column", "kind", "distinct", "blank", "examples"], lines, 0, 1, 4)
    if proposal.command:
        print("A guess at their roles. Check it, and that no feature gives an outcome away:\n")
        print(f"  {proposal.command}\n")
    for note in proposal.notes:
        print(note)
    if proposal.command:
        print("Then give the flags to 'phenocourse fit'.")


def print_inspection(found: Inspection) -> None:
    print(
        f"Format {found.format}: {found.records:,} records of {found.people:,} people, "
        f"{found.rows:,} rows, {found.features:,} features"
        + ("." if found.missing is None else f"; {found.missing:.1%} of cells not measured.")
    )
    unit = found.time_unit or "(no unit)"
    print(
        f"Rows: every {found.step:g} {unit}."
        if found.step
        else f"Rows: each distinct time, in {unit}."
    )
    print(f"Design: {found.design}.")
    if found.lines:
        print("Lines read: " + ", ".join(f"{name} {n:,}" for name, n in found.lines.items()) + ".")
    if found.outcomes:
        lines = (
            [o["name"], o["timing"], f"{o['labels']:,}", f"{o['blank']:,}", _rate(o)]
            for o in found.outcomes
        )
        print_table(["outcome", "timing", "labels", "blank", "rate"], lines, 0, 1, 4)
    if found.covariates:
        print_table(
            ["covariate", "missing", "values"],
            ([c["name"], _share(c["missing"]), _values(c)] for c in found.covariates),
            0,
            2,
        )
    commonest = sorted(found.by_feature, key=lambda feature: -feature["records"])[:_MOST_FEATURES]
    lines = ([f["name"], f"{f['records']:,}", _share(f["missing"]), _values(f)] for f in commonest)
    print_table(["feature", "records", "missing", "values"], lines, 0, 3)
    _print_rest(found.features - len(commonest))
    print("Left out, changed or odd:" if found.notes else "Nothing was left out or changed.")
    for reason, count in found.notes.items():
        names = f": {listing(found.names[reason], 5)}" if reason in found.names else ""
        print(f"  {count:>11,}  {reason}{names}")
    for reason, listed in found.names.items():
        if reason not in found.notes:
            print(f"{reason.capitalize()}: {listing(listed)}")
    print("\nSuspicious:" if found.suspicious else "\nNo value looks suspicious.")
    for doubt in found.suspicious[:_MOST_DOUBTS]:
        print(f"  {doubt}")
    _print_rest(len(found.suspicious) - _MOST_DOUBTS)


def _print_rest(more: int) -> None:
    if more > 0:
        print(f"  ... and {more:,} more, which --json lists.\n")


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _rate(outcome: dict[str, Any]) -> str:
    if "classes" in outcome:
        return ", ".join(f"{name}: {n:,}" for name, n in list(outcome["classes"].items())[:8])
    if "events" in outcome:
        return f"{_share(outcome['rate'])} ({outcome['events']:,} events)"
    return "" if outcome["mean"] is None else f"mean {value_text(outcome['mean'])}"


def _values(column: dict[str, Any]) -> str:
    if not column["values"]:
        return "none"
    if column["categories"]:
        return f"{column['categories']:,} categories"
    if column["kind"] == "count":
        return f"a code, in {column['values']:,} rows"
    low, median, high = (value_text(column[end]) for end in ("lowest", "median", "highest"))
    return f"{low} to {high}, median {median} {column['unit'] or ''}".rstrip()
