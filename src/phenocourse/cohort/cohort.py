"""The `Cohort`: a set of records, each a few rows in time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import from_arrays, from_tables, lazy, splits
from phenocourse.cohort.align import aligned
from phenocourse.cohort.built import Built
from phenocourse.cohort.clock import duration, unit_named
from phenocourse.cohort.frames import Framed
from phenocourse.cohort.schema import (
    OUTCOME_ROLES,
    ROLES,
    Schema,
    Variable,
    merged,
    names,
)
from phenocourse.cohort.shard import Shard, per_record
from phenocourse.cohort.storage import Packed, open_cohort, write_cohort
from phenocourse.errors import InputError, listing, suggestion
from phenocourse.files.bundle import undamaged
from phenocourse.files.cells import as_text
from phenocourse.files.disk import PathLike, existing, get_paths
from phenocourse.files.names import positions
from phenocourse.notebooks import fact_sheet
from phenocourse.reading_options import ReadOptions


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(Framed):
    """Patient records with their features, covariates, treatments and outcomes.

    Build one with `phenocourse.read`, `from_long`, `from_wide` or `from_arrays`.
    `notes` counts what reading skipped or merged; `reading` is how the data was read;
    `details` has the lines of each table, and the names of what was left out.
    """

    @classmethod
    def from_long(
        cls,
        table: Any,
        id: str,
        time: str,
        feature: str,
        value: str | None = None,
        *,
        records: Any = None,
        **options: Any,
    ) -> Cohort:
        """From a frame or file with a line a measurement. Without `value`, codes are counted.

        `records` is a table with a line a record; `options` are those of `ReadOptions`.
        """
        given = {"id": id, "time": time, "feature": feature, "value": value, **options}
        cohort = cls.from_built(from_tables.build(table, records, ReadOptions.of(given)))
        return replace(cohort, input_paths=get_paths([table, records]))

    @classmethod
    def from_wide(
        cls,
        table: Any,
        id: str,
        time: str | None = None,
        features: Sequence[str] | str | None = None,
        *,
        records: Any = None,
        **options: Any,
    ) -> Cohort:
        """From a frame or file with a column a feature. Without `time`, a line is a record.

        `records` is a table with a line a record; `options` are those of `ReadOptions`.
        """
        given = {"id": id, "time": time, "features": features, **options}
        cohort = cls.from_built(from_tables.build(table, records, ReadOptions.of(given)))
        return replace(cohort, input_paths=get_paths([table, records]))

    @classmethod
    def from_arrays(
        cls,
        slices: Sequence[Any],
        features: Sequence[str] | None = None,
        times: Sequence[Any] | None = None,
        treatments: Mapping[str, Any] | Sequence[Any] | None = None,
        outcomes: Mapping[str, Any] | None = None,
        *,
        covariates: Mapping[str, Any] | None = None,
        ids: Sequence[Any] | None = None,
        categorical: Sequence[str] = (),
        time_unit: str | None = None,
        prediction_time: Any = None,
        gap: float | str | None = None,
        groups: Mapping[str, Any] | None = None,
        follow_up: Any = None,
        event: str | None = None,
        entry: Any = None,
        censor_code: int | str | None = None,
    ) -> Cohort:
        """From a rows-by-features matrix for each record: dense (NaN for gaps) or sparse.

        An outcome has a value for each record (static) or an array for each (dynamic).
        """
        unit = time_unit and unit_named(time_unit)
        built = from_arrays.build(
            slices,
            features,
            times,
            treatments,
            {} if outcomes is None else outcomes,
            {} if covariates is None else covariates,
            ids,
            categorical,
            unit,
            prediction_time,
            gap,
            {} if groups is None else groups,
            follow_up,
            event,
            entry,
            None if censor_code is None else str(censor_code),
        )
        return replace(cls.from_built(built), reading={} if ids is None else {"format": "arrays"})

    @classmethod
    def from_built(cls, built: Built, format: str = "table") -> Cohort:
        reading = {"format": format, "options": built.options.given()}
        reading |= {"date_mark": built.date_mark} if built.date_mark else {}
        ledger = built.ledger
        details = {"lines": ledger.lines, "names": ledger.names, "records": len(built.shard)}
        details |= {"meanings": ledger.meanings} if ledger.meanings else {}
        return cls(built.schema, (built.shard,), dict(+ledger.notes), reading, details)

    @classmethod
    def concat(cls, cohorts: Iterable[Cohort]) -> Cohort:
        """All the records of several cohorts, with columns matched by name."""
        parts = list(cohorts)
        if not parts:
            raise InputError("There is nothing to concatenate. Give at least one cohort.")
        first = parts[0]
        if len({(part.schema.step, part.schema.time_unit, part.is_sparse) for part in parts}) > 1:
            raise InputError(
                "The cohorts differ in step, time unit or sparseness. Read them alike."
            )
        if len({part.schema.design for part in parts}) > 1:
            raise InputError(
                "The cohorts differ in prediction time, gap or horizon. Read them alike."
            )
        roles: dict[str, Any] = {
            role: merged([part.schema.of(role) for part in parts]) for role in ROLES
        }
        schema = replace(first.schema, **roles)
        shard = Shard.stack([part._laid_out(schema).stacked() for part in parts])
        if np.isnan(shard.treatments).any():
            raise InputError("The cohorts differ in their treatments. Read them alike.")
        if repeats := len(shard) - len(set(shard.ids)):
            if any(part.reading for part in parts):
                raise InputError(
                    f"{repeats} ids occur in more than one cohort. Give each record its own."
                )
            # These are arrays with no ids but their positions.
            keys = np.arange(len(shard)).astype(str).astype(object)
            shard = replace(shard, ids=keys, persons=keys)
        notes = sum((Counter(part.notes) for part in parts), Counter[str]())
        input_paths = tuple(path for part in parts for path in part.input_paths)
        return cls(schema, (shard,), dict(notes), first.reading, input_paths=input_paths)

    def __repr__(self) -> str:
        outcomes = names(self.schema.static_outcomes + self.schema.dynamic_outcomes)
        return (
            f"<Cohort: {len(self):,} records, {self.lengths.sum():,} rows, "
            f"{len(self.features):,} features; outcomes: {listing(outcomes)}>"
        )

    def _repr_html_(self) -> str:
        schema = self.schema
        roles = {
            role.replace("_", " "): ", ".join(names(schema.of(role))[:40])
            + " …" * (len(schema.of(role)) > 40)
            for role in ROLES
        }
        facts = {name: f"{count:,}" for name, count in self.summary().items()}
        facts["features"] += f": {roles.pop('features')}"
        return fact_sheet(
            "Cohort", facts | roles | {"design": schema.design.describe(schema.time_unit)}
        )

    @property
    def reads_whole_records(self) -> bool:
        """Whether static outcomes see data up to the end. PhysioNet 2012 stops at 48 hours."""
        is_open = not self.schema.design.is_timed and self.reading.get("format") != "physionet2012"
        return bool(is_open and self.schema.static_outcomes and self.lengths.max(initial=0) > 1)

    def as_retrospective(self) -> Cohort:
        """Return the same cohort as if it had been read with `prediction_time="end"`."""
        if self.schema.design.is_timed:
            raise InputError(
                "This cohort has a prediction time, so it does not hold whole records. Read the "
                "original data with prediction_time='end'."
            )
        design = replace(self.schema.design, retrospective=True)
        return replace(self, schema=replace(self.schema, design=design))

    def record(self, id: Any) -> Cohort:
        """The one record with this id."""
        if str(id) not in (ids := self.ids):
            raise InputError(
                "The data has no record with that id. It may be one that reading excluded."
            )
        return self[ids.index(str(id))]

    def until(self, time: float | str) -> Cohort:
        """Every record, with only its rows stamped at or before `time`."""
        limit = duration(time, self.schema.time_unit)
        return self.changed(*[partial(_until, limit)] * 2)

    def with_outcomes(self, outcomes: Sequence[str] | str | None) -> Cohort:
        """The same records with only these of the outcomes; None keeps all."""
        if outcomes is None:
            return self
        known = names(self.schema.static_outcomes + self.schema.dynamic_outcomes)
        outcomes, kept = [outcomes] if isinstance(outcomes, str) else outcomes, set()
        for name, position in zip(outcomes, positions(outcomes, known), strict=True):
            if position < 0:
                hint = (
                    suggestion(name, known)
                    if known
                    else "Read the data with outcomes, and records if they are in another table."
                )
                raise InputError(f"The cohort has no outcome {name!r}. {hint}")
            kept.add(known[position])
        roles: dict[str, Any] = {
            role: tuple(v for v in self.schema.of(role) if v.name in kept) for role in OUTCOME_ROLES
        }
        return self._laid_out(replace(self.schema, **roles))

    def with_features(self, features: Sequence[str]) -> Cohort:
        """The same records and rows with only these of the features."""
        found = positions(features, self.features)
        for name, position in zip(features, found, strict=True):
            if position < 0:
                hint = suggestion(name, self.features)
                raise InputError(f"The cohort has no feature {name!r}. {hint}")
        if not found:
            raise InputError("A cohort needs at least one feature.")
        chosen = tuple(self.schema.features[at] for at in dict.fromkeys(found))
        return self._laid_out(replace(self.schema, features=chosen))

    def column(self, name: str) -> tuple[Variable, np.ndarray]:
        """A group or a covariate, as it is stored."""
        known = self.schema.groups + self.schema.covariates
        (at,) = positions([name], names(known)) if isinstance(name, str) else [-1]
        if at < 0:
            hint = suggestion(str(name), names(known)) if known else ""
            raise InputError(
                f"The cohort has no group or covariate {name!r}. Read the data with it in groups "
                f"(--group). {hint}".strip()
            )
        values = [
            np.hstack([shard.groups, shard.covariates])[:, at] for shard in self.outline().shards
        ]
        return known[at], np.concatenate(values)

    def labels(self, variable: Variable, values: np.ndarray) -> pl.Series:
        """Stored values in words, with those that the format gives its codes."""
        meanings = self.details.get("meanings", {}).get(variable.name, {})
        return as_text(variable.labels(values), blanks=[]).replace(meanings)

    def split(
        self,
        test: float | str | Sequence[Any] = 0.2,
        random_state: int | None = 0,
        *,
        by: str | None = None,
        latest: str | None = None,
    ) -> tuple[Cohort, Cohort]:
        """Training and test cohorts, with about the share `test` of the people in the second.

        It is a random share; or whole sites of the group `by`, which `test` may also name; or
        the last by the group `latest`.
        """
        if by is not None and latest is not None:
            raise InputError("Split by a site or by a date: give one of by and latest.")
        person = splits.people_of(self.persons)
        rng = splits.generator(random_state)
        if by is not None:
            is_test, how = splits.sites(*self.column(by), test, rng)
        elif latest is not None:
            is_test, how = splits.last(*self.column(latest), test)
        else:
            is_test, how = splits.random_people(person, test, rng)
        call = splits.call("split", test=test, random_state=random_state, by=by, latest=latest)
        return self.parted(is_test, {"how": how, "call": call})

    def parted(self, is_test: np.ndarray, how: dict[str, str]) -> tuple[Cohort, Cohort]:
        """Each part remembers the other, so that an evaluation can tell that it is held out."""
        person = splits.people_of(self.persons)
        is_shared = is_test & np.isin(person, person[~is_test])
        if not (is_test & ~is_shared).any():
            raise InputError("All the test people have training records too. Split another way.")
        parts = self[~is_test], self[is_test & ~is_shared]
        apart_from = self.details.get("apart from", {})
        how = how | {"of": parts[1].digest()}
        train, test = (
            replace(
                part, details={**part.details, "apart from": apart_from | {other.digest(): said}}
            )
            for part, other, said in zip(parts, parts[::-1], ({}, how), strict=True)
        )
        if is_shared.any():
            notes = Counter(test.notes) + Counter({splits.SHARED: int(is_shared.sum())})
            test = replace(test, notes=dict(notes))
        return train, test

    def summary(self) -> dict[str, int]:
        """Sizes, oddities, and what reading skipped or merged."""
        oddities = {
            "records with one row": int((self.lengths == 1).sum()),
            "records with no measurement": sum(self.each(_empty_records)),
            **self.notes,
        }
        sizes = {
            "records": len(self),
            "people": len(set(self.persons)),
            "rows": int(self.lengths.sum()),
        }
        return sizes | {"features": len(self.features)} | {k: n for k, n in oddities.items() if n}

    def save(self, path: PathLike) -> None:
        """Write one file that `phenocourse.read` opens, a shard at a time."""
        about = {"notes": self.notes, "reading": self.reading, "details": self.details}
        shards = (Packed.of(source()) for source in self.sources(lazy.SHARD_CELLS))
        write_cohort(path, shards, about | {"schema": self.schema.state()})

    @classmethod
    def open(cls, path: PathLike) -> Cohort:
        """Open a file that `save` wrote. Its shards stay on disk, unless there is only one."""
        with undamaged(existing(path), "cohort"):
            content, shards = open_cohort(path)
            about = content["notes"], content["reading"], content.get("details", {})
            return cls(Schema.from_state(content["schema"]), shards, *about, get_paths([path]))

    def _laid_out(self, schema: Schema) -> Cohort:
        if schema == self.schema:
            return self
        bare = replace(self.schema, features=()), replace(schema, features=())
        return self.changed(
            partial(aligned, source=self.schema, target=schema),
            partial(aligned, source=bare[0], target=bare[1]),
            schema=schema,
        )


def _until(limit: float, shard: Shard) -> Shard:
    return shard.keep_rows(shard.times <= limit)


def _empty_records(shard: Shard) -> int:
    return int((per_record(np.add, shard.cells_by_row, shard.offsets, 0) == 0).sum())
