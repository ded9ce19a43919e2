"""The one path from a database's mapping to a cohort: its roles, its design, and its events."""

from dataclasses import replace

import numpy as np
import polars as pl

from phenocourse.cohort.binning import Rows
from phenocourse.cohort.built import Built, Column, Records
from phenocourse.cohort.clock import Clock, duration, step_width
from phenocourse.cohort.design import END_OF_RECORD, Study
from phenocourse.cohort.events import Events
from phenocourse.cohort.gathering import gather
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.sources import Sources, open_records
from phenocourse.cohort.vocabulary import Vocabulary
from phenocourse.errors import InputError, listing, suggestion
from phenocourse.files.names import fold, is_among
from phenocourse.files.table import Habits, Table
from phenocourse.formats.folder import Folder
from phenocourse.formats.giveaways import giving_away
from phenocourse.formats.mapping import Database, EventTable, get_end_column, time_of
from phenocourse.formats.request import Request
from phenocourse.formats.streaming import stream_events
from phenocourse.reading_options import ReadOptions

_DEFAULTS = {"max_features": 300, "stray_text": "blank"}
_FIXED = """time feature value value_unit treatments person origin missing_treatment censor_code
    layer sheet"""
_INTERNAL = ("id", "person", "owner", "origin", "end", "at_risk", "is_death_censored")


def read_database(database: Database, folder: Folder, request: Request) -> Built:
    """`request.records` may add covariates, outcomes and prediction times, by the record's id."""
    request.options.refuse(_FIXED, "is fixed by this format")
    if database.records.is_empty():
        raise InputError(f"{folder.path} has no records of this unit. Choose another unit.")
    return _Reader(database, folder, request).read()


class _Reader:
    def __init__(self, database: Database, folder: Folder, request: Request) -> None:
        self.database, self.folder, self.expected = database, folder, request.expected
        self.frame, self.ledger, self.store = database.records, folder.ledger, request.store
        defaults = _DEFAULTS | database.defaults
        if isinstance(request.options.features, list):
            del defaults["max_features"]
        if request.options.prediction_time == END_OF_RECORD:
            defaults.pop("gap", None)
        self.options = options = ReadOptions.of(defaults | request.options.given())
        self.clock = Clock("dates", options.time_unit, options.step)
        self.origins = self.frame["origin"].to_numpy()
        hidden = [
            *_INTERNAL,
            *map(time_of, database.outcomes),
            *map(get_end_column, database.outcomes),
        ]
        self.own = own = Table(
            self.frame.drop(hidden, strict=False),
            "the database's records",
            notes=self.ledger.notes,
            habits=Habits(options.day_first, mix_zones=True),
        )
        keyed = replace(options, id=options.id or "id")
        theirs = open_records(request.records, str(keyed.id), keyed, self.ledger)
        self.sources = Sources(
            keyed, self.ledger, self.frame["id"], own, own, np.arange(len(own)), theirs
        )
        self.static, self.dynamic = self._outcomes()
        self.stay_event = self._find_stay_event()
        # A model of a dynamic outcome needs the later rows even where there are no labels.
        self.keeps_later = bool(self.dynamic or options.dynamic)

    def read(self) -> Built:
        options, database = self.options, self.database
        tables = self._tables()
        study, windows = self._design()
        events = Events(options.categorical or [], self.store)
        for table in tables:
            stream_events(
                table, self.folder, windows, self.clock.per_unit, self.keeps_later, events
            )
        by_name = giving_away([*self.static, *self.dynamic])
        vocabulary = Vocabulary(
            events,
            options,
            self.expected,
            self.ledger,
            gives_away=lambda text: text in database.revealing or by_name(text),
        )
        step = step_width(options.step, self.clock.unit)
        rows, features, values = gather(events, vocabulary, len(study.records), step, self.ledger)
        by_row = [self._in_periods(name, windows, rows) for name in self.dynamic]
        built = Built.of(study, rows, features, values, dynamic_outcomes=by_row)
        by_record = built.schema.covariates + built.schema.static_outcomes
        categories = (options.categorical or []) + [v.name for v in by_record if v.categories]
        settled = replace(
            options,
            dynamic=self.dynamic or None,
            time_unit=self.clock.unit,
            categorical=list(dict.fromkeys(categories)) or None,
            tables=[table.name for table in tables] if len(database.tables) > 1 else None,
            encoding=None,
            id=None,
        )
        return replace(built, options=settled)

    def _outcomes(self) -> tuple[list[str], list[str]]:
        """The static ones, and the dynamic."""
        database, options = self.database, self.options
        known = [*database.outcomes, *database.periods]
        static, dynamic = [], []
        for name in options.outcomes or []:
            if fold(name) in database.periods and not self.sources.in_records(name):
                dynamic.append(fold(name))
            elif is_among(name, known) or self.sources.in_records(name):
                static.append(name)
            elif not is_among(name, self.expected.optional):
                raise InputError(
                    f"There is no outcome {name!r} for these records. {suggestion(name, known)} "
                    "For another, give a table with an id column as records."
                )
        if wrong := [name for name in options.dynamic or [] if is_among(name, static)]:
            raise InputError(f"{listing(wrong)} has one label a record. Drop dynamic.")
        return static, dynamic

    def _find_stay_event(self) -> str | None:
        """Return the death in a stay that the option `event` names, if it names one."""
        event, censored = self.options.event, self.database.censored
        if event is None or not is_among(event, self.static + self.dynamic):
            return None
        candidates = [
            name
            for name in self.database.outcomes
            if time_of(name) in self.frame and not self.sources.in_records(name)
        ]
        if not is_among(event, candidates):
            raise InputError(
                f"event (--event) must be an outcome whose time the database has, not {event!r}. "
                f"{suggestion(event, candidates)}"
            )
        if (name := self.own.find(event)) == censored:
            return None
        if censored and is_among(censored, self.static):
            raise InputError(
                f"A cohort has one time to event, and {censored!r} is one. Drop event (--event), "
                f"or drop {censored!r} from outcomes."
            )
        return name

    def _column(self, name: str) -> Column:
        variable, values = self.sources.read_values(name, self.expected)
        return variable, np.asarray(self.sources.by_record(name, values))

    def _read_outcome(self, name: str) -> Column:
        """Return a static outcome. As a plain label, it is blank for an ongoing stay."""
        variable, labels = self._column(name)
        is_in_stay = get_end_column(variable.name) in self.frame
        is_timed = self.options.horizon or variable.name == self.stay_event
        if is_in_stay and not (is_timed or self.sources.in_records(name)):
            is_ongoing = (labels == 0) & np.isfinite(self._elapsed(time_of(variable.name)))
            self.ledger.note("labels left blank, as the stay has not ended", is_ongoing.sum())
            labels = np.where(is_ongoing, np.nan, labels)
        return variable, labels

    def _covariate(self, name: str) -> Column:
        if not self.sources.in_records(name):
            check_covariate(name, [n for n in self.own.columns if n not in self.database.outcomes])
        return self._column(name)

    def _elapsed(self, column: str) -> np.ndarray:
        return (self.frame[column].cast(float).to_numpy() - self.origins) / self.clock.per_unit

    def _design(self) -> tuple[Study, pl.DataFrame]:
        """Also each record's window on its events, as `stream_events` takes it."""
        options, sources, frame, clock = self.options, self.sources, self.frame, self.clock
        covariates = list(map(self._covariate, options.covariates or []))
        outcomes = list(map(self._read_outcome, self.static))
        groups = [
            sources.group(name)
            for name in options.groups or []
            if sources.has(name) or not is_among(name, self.expected.optional)
        ]
        study = Study(
            Records(
                frame["id"].to_numpy(), frame["person"].to_numpy(), covariates, outcomes, groups
            ),
            clock.unit,
            self.ledger,
        )
        study.predict_at(
            sources.moment("prediction_time", clock, self.origins),
            options.gap,
            options.horizon,
            sources.is_retrospective,
        )
        study.set_entry(sources.moment("entry", clock, self.origins))
        # The database's times say nothing of the user's outcome of the same name.
        own = [variable.name for variable, _ in outcomes if not sources.in_records(variable.name)]
        concurrent = tuple(name for name in self.database.concurrent if name in own)
        study.design = replace(study.design, concurrent=concurrent)
        follow_up = sources.moment("follow_up", clock, self.origins)
        ends = np.fmin(self._elapsed("at_risk"), np.nan if follow_up is None else follow_up)
        times = {name: self._elapsed(time_of(name)) for name in own if time_of(name) in frame}
        if (censored := self.database.censored) in times:
            study.follow(str(censored), times[str(censored)])
            self.ledger.note(
                "deaths after the end of follow-up, censored there",
                frame["is_death_censored"].sum(),
            )
        if event := self.stay_event:
            stay_ends = self._elapsed(get_end_column(event))
            study.follow(event, stay_ends, is_competing=np.isinf(times[event]))
        is_kept = study.settle(ends, times, self.keeps_later)

        lookback = np.inf if options.lookback is None else duration(options.lookback, clock.unit)
        if lookback < 0:
            raise InputError("lookback counts back from time zero, and must be 0 or more.")
        known_by = study.times if study.cuts else np.inf
        windows = {
            "id": frame["id"].filter(is_kept),
            "record": np.arange(is_kept.sum(), dtype=np.int32),
            "first": -lookback * clock.per_unit,
            "last": np.fmin(self._elapsed("end")[is_kept], known_by) * clock.per_unit,
            "known_by": known_by * clock.per_unit,
        }
        links = frame if self.database.links is None else self.database.links
        return study, links.select("id", "owner", "origin").join(
            pl.DataFrame(windows), "id", maintain_order="left"
        )

    def _tables(self) -> list[EventTable]:
        known = {table.name: table for table in self.database.tables}
        present = [name for name in known if self.folder.has(name)]
        wanted = [name.lower() for name in self.options.tables or present]
        for name in wanted:
            if name not in known:
                raise InputError(
                    f"No features come from a table {name!r}. {suggestion(name, present)}"
                )
            if name not in present:
                raise InputError(
                    f"{self.folder.path} has no table {name!r}, which tables or the model asks "
                    "for. Export it too, or name the others in tables (--tables)."
                )
        if not wanted:
            raise InputError(
                f"{self.folder.path} has no table of events. Export some of {listing(known)}."
            )
        self.ledger.names["tables of events that are absent"] = [
            n for n in known if n not in present
        ]
        return [table for name, table in known.items() if name in wanted]

    def _in_periods(self, name: str, windows: pl.DataFrame, rows: Rows) -> Column:
        """1 in the rows whose stamp falls in one of a record's periods."""
        periods = self.database.periods[name]().join(windows.select("id", "record", "origin"), "id")
        record = periods["record"].to_numpy()
        start, stop = (
            ((periods[end] - periods["origin"]) / self.clock.per_unit).to_numpy()
            for end in ("start", "stop")
        )
        # Complex numbers sort by record, then time.
        stamps, is_known = rows.record_of_row + 1j * rows.times, ~np.isnan(start + stop)
        changes = np.zeros(len(stamps) + 1)
        np.add.at(changes, np.searchsorted(stamps, (record + 1j * start)[is_known]), 1)
        np.add.at(changes, np.searchsorted(stamps, (record + 1j * stop)[is_known], "right"), -1)
        is_unknown = np.isin(rows.record_of_row, record[~is_known])
        return Variable(name, "binary"), np.where(is_unknown, np.nan, changes.cumsum()[:-1] > 0)


def check_covariate(name: str, known_at_start: list[str]) -> None:
    if not is_among(name, known_at_start):
        raise InputError(
            f"{name!r} can't be a covariate: only what is known at the start can. "
            f"{suggestion(name, known_at_start)} For another, give a table as records."
        )
