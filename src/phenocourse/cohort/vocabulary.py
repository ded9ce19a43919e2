"""From the kinds of event that were read to a cohort's features: types, units and names."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from phenocourse.cohort.binning import check_width
from phenocourse.cohort.built import Expected, Ledger
from phenocourse.cohort.event_values import clean_numeric_events, split_compound_events
from phenocourse.cohort.events import BLANK, COUNTED, Events, Key
from phenocourse.cohort.missing_codes import MISSING_CODES, MissingCodePolicy, match_coded_labels
from phenocourse.cohort.schema import Variable, categorical, counterparts
from phenocourse.errors import InputError, suggestion
from phenocourse.files.compounds import check_category_count
from phenocourse.files.names import fold, is_among
from phenocourse.files.numbers import (
    NO_RESULTS,
    NO_UNIT,
    STRAY_TEXT,
    are_categories,
    says_no_result,
    truths,
)
from phenocourse.reading_options import ReadOptions

MOST_DATABASE_CATEGORIES = 30
_GIVES_AWAY = "lines that could give an outcome away, left out"
BEYOND_VOCABULARY = "features beyond the vocabulary (max_features), left out"
_RARE = f"lines of {BEYOND_VOCABULARY}"


@dataclass
class _Feature:
    """`values` maps each of its keys to a value, or to NaN if the lines have their own."""

    variable: Variable
    values: dict[int, float]
    # Keys with no value, whose lines still open a row.
    blanks: list[int] = field(default_factory=list)


def chosen_keys(events: Events, options: ReadOptions) -> np.ndarray:
    """Which keys `features` names, by name or by code."""
    if not isinstance(options.features, list):
        return np.ones(len(events.keys), bool)
    wanted = set(map(fold, options.features))
    return np.array([not wanted.isdisjoint(map(fold, key[:2])) for key in events.keys], bool)


class Vocabulary:
    """For each key of the events: its `column` or -1, its `value`, and whether it `opens` a row.

    A line that is left out opens no row: its time alone could give an outcome away. The keys
    that are `markers` do open one.
    A database has `gives_away`, which picks out names, and may have numbers among its text.
    """

    def __init__(
        self,
        events: Events,
        options: ReadOptions,
        expected: Expected,
        ledger: Ledger,
        markers: np.ndarray | bool = False,
        gives_away: Callable[[str], object] | None = None,
    ) -> None:
        self._lines = events.lines_by_key()
        key_count, categories = len(events.keys), options.categorical or []
        parts = split_compound_events(
            events, self._lines, categories, expected.numeric_names, ledger
        )
        if added_count := len(events.keys) - key_count:
            self._lines = events.lines_by_key()
            markers = np.pad(np.broadcast_to(markers, key_count), (0, added_count))
        if parts and isinstance(options.features, list):
            listed = [part for name in options.features for part in parts.get(fold(name), [name])]
            options = replace(options, features=listed)
        self._events, self._options, self._ledger = events, options, ledger
        self._keys = list(events.keys)
        self._policy = MissingCodePolicy(options.missing_codes, expected.schema)
        self._is_database = gives_away is not None
        self.model_features = expected.schema.features if expected.schema else ()
        self._kinds = {fold(v.code or v.name): v.kind for v in self.model_features}
        words = pl.Series([key.word for key in self._keys], dtype=pl.String)
        self._truths, self._no_result = truths(words).to_numpy(), says_no_result(words).to_numpy()

        is_chosen, is_listed = chosen_keys(events, options), isinstance(options.features, list)
        self._leave(
            "lines of features that were not chosen, left out",
            np.flatnonzero(~(is_chosen | markers)),
        )
        groups = defaultdict(list)
        for at in np.flatnonzero(
            is_chosen & np.logical_not(markers) & (is_listed | (self._lines > 0))
        ).tolist():
            groups[fold(self._keys[at].code or self._keys[at].name)].append(at)
        check_width(len(groups))
        features = []
        for keys in groups.values():
            if gives_away and not is_listed and self._tells(keys, gives_away):
                self._leave(_GIVES_AWAY, keys, [self._keys[keys[0]].name])
            else:
                features += self._features(keys)
        features.sort(key=lambda f: (fold(f.variable.name), f.variable.code, f.variable.unit))
        if isinstance(options.features, list):
            features = self._as_listed(features, options.features, expected)
        if options.max_features:
            features = (
                self._as_model(features) if self.model_features else self._most_frequent(features)
            )
        if not features:
            why = "".join(f" ({n:,} {reason})" for reason, n in (+ledger.notes).most_common(1))
            raise InputError(
                f"No feature is left to read{why}. Check features, that the tables spell their ids "
                "alike, and that there is data before the prediction time."
            )
        self.variables = _named_apart([feature.variable for feature in features])
        self.column, self.value = np.full(len(self._keys), -1), np.full(len(self._keys), np.nan)
        self.opens = np.zeros(len(self._keys), bool) | markers
        for column, feature in enumerate(features):
            for at, value in feature.values.items():
                self.column[at], self.value[at], self.opens[at] = column, value, True
            self.opens[feature.blanks] = True
        self._clean_numbers()

    def _clean_numbers(self) -> None:
        """Blank the missing-value codes, and mark the features that then hold only 0 and 1."""
        number_columns = np.where(np.isnan(self.value), self.column, -1)
        variables, has_other_values = clean_numeric_events(
            self._events, self.variables, number_columns, self._policy, self._ledger
        )
        is_binary = np.isin(np.arange(len(variables)), self.column) & ~has_other_values
        self.variables = [
            replace(variable, kind="binary") if flag and variable.kind == "continuous" else variable
            for variable, flag in zip(variables, is_binary, strict=True)
        ]
        if len(self._events.keys) > len(self._keys):
            # The key of the codes opens a row, as a blank does.
            self.column, self.value = np.append(self.column, -1), np.append(self.value, np.nan)
            self.opens = np.append(self.opens, True)

    def _leave(
        self, reason: str, keys: Sequence[int] | np.ndarray, names: Sequence[str] = ()
    ) -> None:
        if len(keys) and (lines := self._lines[keys].sum()):
            self._ledger.note(reason, lines, names)

    def _tells(self, keys: list[int], gives_away: Callable[[str], object]) -> bool:
        """By its name, its code or, if it has no numbers, any of its words."""
        own = [self._keys[at] for at in keys]
        words = [key.word for key in own]
        texts = {own[0].name, own[0].code, *(() if None in words else words)}
        return any(map(gives_away, filter(None, texts)))

    def _are_flags(self, numbers: list[int]) -> bool:
        """Beside 40, N is not a no."""
        return not (numbers and self._have_numbers[numbers].any())

    @cached_property
    def _have_numbers(self) -> np.ndarray:
        return self._events.have_numbers()

    def _features(self, keys: list[int]) -> list[_Feature]:
        """The keys of one code or name, as one feature or as one for each unit."""
        spellings: Counter[str] = Counter()
        for at in keys:
            spellings[self._keys[at].name] += self._lines[at]
        name = max(spellings, key=lambda spelling: (spellings[spelling], spelling))
        if len(spellings) > 1 and not self._is_database:
            self._ledger.note("features spelt in several ways, merged", 1, [" = ".join(spellings)])
        variable = Variable(name, code=self._keys[keys[0]].code)
        if self._keys[keys[0]].word == COUNTED:
            return [_Feature(replace(variable, kind="count"), dict.fromkeys(keys, 1.0))]
        keys = [at for at in keys if self._lines[at]]
        numbers = [at for at in keys if self._keys[at].word is None]
        words = [at for at in keys if self._keys[at].word]
        blanks = [at for at in keys if self._keys[at].word == BLANK]
        kind = self._kinds.get(fold(variable.code or name))
        if kind == "count" or (not (kind or numbers or words) and self._options.count_codes):
            return [_Feature(replace(variable, kind="count"), dict.fromkeys(keys, 1.0))]
        self._leave("lines with a blank value, taken as not measured", blanks)
        if self._is_categorical(name, kind, numbers, words):
            self._leave("numbers among a feature's text, taken as not measured", numbers, [name])
            return self._categories(variable, words, blanks + numbers)
        answers = {at: self._truths[at] for at in words if not np.isnan(self._truths[at])}
        answers = answers if answers and self._are_flags(numbers) else {}
        strays = [at for at in words if at not in answers]
        for at in strays:
            self._stray(at)
        return self._by_unit(variable, numbers, answers, blanks + strays)

    def _is_categorical(
        self, name: str, kind: str | None, numbers: list[int], words: list[int]
    ) -> bool:
        if not words or fold(name) in map(fold, self._options.categorical or []):
            return bool(words)
        if kind:
            return kind == "categorical"
        if not numbers:
            return are_categories(pl.Series([self._keys[at].word for at in words]))
        telling = [at for at in words if not self._no_result[at]]
        return self._is_database and self._lines[telling].sum() > self._lines[numbers].sum()

    def _categories(
        self, variable: Variable, words: list[int], blanks: list[int]
    ) -> list[_Feature]:
        if missing_codes := self._policy.get_known_codes(variable):
            spellings = pl.Series([self._keys[at].word for at in words])
            coded_keys = np.array(words)[match_coded_labels(spellings, missing_codes)].tolist()
            self._leave(MISSING_CODES, coded_keys, [variable.name])
            words, blanks = [at for at in words if at not in coded_keys], blanks + coded_keys
            if not words:
                return [_Feature(variable, {}, blanks)]
        # The commonest spelling names a category; the cap keeps its copies few.
        copies = np.minimum(self._lines[words], 100)
        labels = pl.Series([self._keys[at].word for at in words]).gather(
            np.repeat(range(len(words)), copies)
        )
        coded, codes = categorical(variable.name, labels)
        if self._is_database and len(coded.categories) > MOST_DATABASE_CATEGORIES:
            self._leave("lines of free text, left out", words, [variable.name])
            return []
        if not is_among(variable.name, self._options.categorical or []):
            check_category_count(variable.name, coded.categories)
        values = dict(zip(words, codes[np.cumsum(copies) - 1], strict=True))
        return [_Feature(replace(coded, code=variable.code), values, blanks)]

    def _stray(self, at: int) -> None:
        key = self._keys[at]
        if not self._no_result[at] and self._options.stray_text != "blank":
            raise InputError(
                f"{self._events.first_seen[key]}: {str(key.word)[:40]!r} is text, but "
                f"{key.name!r} is numeric. Correct it, list {key.name!r} in categorical, or set "
                "stray_text to 'blank'."
            )
        self._leave(NO_RESULTS if self._no_result[at] else STRAY_TEXT, [at], [key.name])

    def _by_unit(
        self, variable: Variable, numbers: list[int], answers: dict[int, float], blanks: list[int]
    ) -> list[_Feature]:
        units = defaultdict(list)
        for at in sorted(numbers, key=lambda at: (-self._lines[at], self._keys[at].unit)):
            units[_unit_of(self._keys[at])].append(at)
        if len(units) == 2 and "" in units:
            self._leave(NO_UNIT, bare := units.pop(""))
            next(iter(units.values())).extend(bare)
        if len(units) > 1:
            self._ledger.note("features in several units, split by unit", 1, [variable.name])
        features = []
        for keys in units.values() or [[]]:
            unit = self._keys[keys[0]].unit if keys else ""
            code = variable.code or (variable.name if unit or len(units) > 1 else "")
            own = replace(variable, unit=unit, code=code)
            features.append(_Feature(own, dict.fromkeys(keys, np.nan) | answers, blanks))
            answers, blanks = {}, []
        return features

    def _as_listed(
        self, features: list[_Feature], listed: list[str], expected: Expected
    ) -> list[_Feature]:
        by_label = defaultdict(list)
        for feature in features:
            for label in {fold(feature.variable.name), fold(feature.variable.code)}:
                by_label[label].append(feature)
        optional, ordered = set(map(fold, expected.optional)), {}
        for name in listed:
            if fold(name) not in by_label and fold(name) not in optional:
                known = dict.fromkeys(key.name for key in self._keys)
                raise InputError(f"The data has no feature {name!r}. {suggestion(name, known)}")
            kind = "count" if self._options.feature and not self._options.value else "continuous"
            for feature in by_label.get(fold(name)) or [_Feature(Variable(name, kind), {})]:  # type: ignore[arg-type]
                if fold(feature.variable.name) == fold(name):
                    feature.variable = replace(feature.variable, name=name)
                ordered[id(feature)] = feature
        return list(ordered.values())

    def _as_model(self, features: list[_Feature]) -> list[_Feature]:
        """New data gets the model's vocabulary, whatever is frequent in it."""
        found = counterparts(self.model_features, [feature.variable for feature in features])
        if max(found) < 0:
            raise InputError("The data has none of the model's features. Code it as it was coded.")
        self._ledger.note("features of the model that no record has", found.count(-1))
        for at in set(range(len(features))) - set(found):
            self._leave(_RARE, list(features[at].values))
        return [
            _Feature(theirs, {})
            if at < 0
            else replace(features[at], variable=replace(features[at].variable, name=theirs.name))
            for theirs, at in zip(self.model_features, found, strict=True)
        ]

    def _most_frequent(self, features: list[_Feature]) -> list[_Feature]:
        """By the records that have them, and then by their lines."""
        most = self._options.max_features or len(features)
        if len(features) <= most:
            return features
        column = np.full(len(self._keys), len(features), np.int64)
        for at, feature in enumerate(features):
            column[list(feature.values)] = at
        size = len(features) + 1
        records = self._events.records_by_column(column, size)[:-1]
        order = np.lexsort((-np.bincount(column, self._lines, size)[:-1], -records))
        for at in order[most:]:
            self._leave(_RARE, list(features[at].values))
        self._ledger.note(BEYOND_VOCABULARY, len(order) - most)
        return [features[at] for at in np.sort(order[:most])]


def _unit_of(key: Key) -> str:
    return fold(key.unit).replace("μ", "u")


def _named_apart(variables: list[Variable]) -> list[Variable]:
    """Namesakes get their unit if they are one code, and otherwise their code too."""
    codes, namesakes = defaultdict(set), Counter[str]()
    for variable in variables:
        namesakes[fold(variable.name)] += 1
        codes[fold(variable.name)].add(variable.code)
    versions = Counter(variable.code for variable in variables)
    named = []
    for variable in variables:
        name = variable.name
        if namesakes[fold(name)] > 1:
            code = f" ({variable.code})" * (len(codes[fold(name)]) > 1)
            name += code + f" [{variable.unit or 'no unit'}]" * (versions[variable.code] > 1)
        named.append(variable if name == variable.name else replace(variable, name=name))
    return named
