"""Keeping small counts of people off the page, and out of what is exported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import polars as pl

from phenocourse.evaluation.phenotypes import EVERYONE, Phenotypes
from phenocourse.evaluation.result import Evaluation, frame_of

Line = dict[str, Any]

_OF_PEOPLE = ("people", "people_with_event", "people_without", "fewest_people")
_COUNTS = ("records", "labels", "events", "people", "people_with_event", "people_without")
_PARTS_OF = {"subgroups": ("outcome", "variable"), "folds": ("outcome",)}


@dataclass(frozen=True)
class Privacy:
    """Counts from 1 to just under `least` are small."""

    least: int

    def is_small(self, count: int | None) -> bool:
        return count is not None and 0 < count < self.least

    def text(self, count: int | None, is_rounded: bool = False) -> str:
        if count is None or self.is_small(count):
            return f"<{self.least}"
        return f"about {count:,}" if is_rounded else f"{count:,}"

    def rounded(self, count: int) -> int:
        step = 10 * -(-(self.least - 1) // 10)
        return max(round(count / step) * step, -(-self.least // step) * step) if count else 0

    def parts(self, counts: Sequence[int], people: Sequence[int]) -> tuple[list[int | None], bool]:
        """Parts of a known total. They are rounded if subtraction would show the hidden ones."""
        is_rounded = self.is_small(sum(filter(self.is_small, people)))
        shown = [
            None if self.is_small(n) else self.rounded(count) if is_rounded else count
            for count, n in zip(counts, people, strict=True)
        ]
        return shown, is_rounded

    def evaluation(self, evaluation: Evaluation) -> Evaluation:
        tables = {}
        few = [name for name, counts in evaluation.outcomes.items() if self._is_telling(counts)]
        for name, table in evaluation.tables.items():
            lines = [
                line
                for line in table.to_dicts()
                if line.get("outcome") not in few or name == "single_inputs"
            ]
            if name == "shifts":
                lines = [self._shift(line) for line in lines]
            else:
                lines = self._lines(lines, _PARTS_OF.get(name))
            if name in _PARTS_OF:
                # The name of a rare category may be that of a person.
                lines = [line for line in lines if line["people"] is not None]
            if lines:
                tables[name] = frame_of(lines, evaluation.data, evaluation.retrospective)
        return replace(
            evaluation, tables=tables, too_few=list(dict.fromkeys(evaluation.too_few + few))
        )

    def phenotypes(self, found: Phenotypes) -> Phenotypes:
        def hidden(frame: pl.DataFrame, *total_of: str) -> list[Line]:
            lines = frame.to_dicts()
            whole, parts = (
                [line for line in lines if (line["phenotype"] == EVERYONE) == side]
                for side in (True, False)
            )
            return self._lines(whole, None) + self._lines(parts, total_of or None)

        terms, trajectories = found.terms.to_dicts(), found.trajectories.to_dicts()
        for line in terms + trajectories:
            for prefix in ("", "overall_"):
                if self.is_small(line.pop(f"{prefix}fewest_people")):
                    line[f"{prefix}mean"] = None
        sizes = hidden(found.sizes, "data")
        for line in sizes:
            if line["rounded"] and line["records"]:
                line["share"] = line["records"] / sizes[0]["records"]
        outcomes = hidden(found.outcomes, "outcome")
        events = {
            (line["phenotype"], line["outcome"]): line.get("people_with_event")
            for line in found.outcomes.to_dicts()
        }
        for line in outcomes:
            line["few_events"] = bool(line["people"]) and self.is_small(
                events[line["phenotype"], line["outcome"]]
            )
        # From one point to the next, the number of people changes by small counts.
        survival = [
            {key: value for key, value in line.items() if key not in ("people", "rounded")}
            for line in hidden(found.survival)
            if line["value"] is not None
        ]
        # A curve that stops before its first events would look free of them.
        has_events = {(line["phenotype"], line["curve"]) for line in survival if line["value"] % 1}
        survival = [line for line in survival if (line["phenotype"], line["curve"]) in has_events]
        for line in survival if self.least > 1 else ():
            line["value"] = round(line["value"], 2)
        frames = (
            frame_of(lines, found.data)
            for lines in (sizes, terms, outcomes, trajectories, survival)
        )
        return Phenotypes(found.data, found.time_unit, *frames, sampled=found.sampled)

    def shown(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Points of curves: only those of enough people, and without the counts."""
        counts = [name for name in _OF_PEOPLE if name in frame.columns]
        kept = frame.filter(*(pl.col(name) >= self.least for name in counts)) if counts else frame
        return kept.drop(counts) if self.least > 1 else kept

    def _lines(self, lines: list[Line], total_of: Sequence[str] | None) -> list[Line]:
        """Lines that agree in the columns `total_of` are the parts of a total."""
        totals: dict[tuple[Any, ...], list[Line]] = {}
        for line in filter(self._is_telling, lines):
            totals.setdefault(tuple(line[key] for key in total_of or ()), []).append(line)
        shown = []
        for line in lines:
            hidden = totals.get(tuple(line[key] for key in total_of), []) if total_of else []
            is_rounded = any(
                self.is_small(sum(other.get(name) or 0 for other in hidden)) for name in _OF_PEOPLE
            )
            own = dict(line)
            if self._is_telling(line):
                # The columns before the first count say what a line is about.
                kept = [*takewhile(lambda key: key not in _COUNTS + _OF_PEOPLE, line), "data"]
                kept += [] if self.is_small(line.get("people")) else ["people", "records"]
                own = {key: value if key in kept else None for key, value in line.items()}
            if is_rounded:
                own |= {key: self.rounded(own[key]) for key in _COUNTS if own.get(key)}
                # With the sizes in Table 1, these would give the exact counts back.
                own |= {key: None for key in own if key.startswith("prevalence")}
                own |= {"value": round(own["value"], 2)} if own.get("value") else {}
            own.pop("fewest_people", None)
            shown.append(own | ({"rounded": is_rounded} if "people" in line else {}))
        return shown

    def _is_telling(self, line: Line) -> bool:
        return any(self.is_small(line.get(name)) for name in _OF_PEOPLE)

    def _shift(self, line: Line) -> Line:
        own = {
            key: round(value, 2) if key.startswith("measured") else value
            for key, value in line.items()
            if key != "people"
        }
        return own | ({"measured": None} if self.is_small(line["people"]) else {})
