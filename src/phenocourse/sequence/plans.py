"""Plans of treatment: fixed values, and rules that read a feature."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from phenocourse.cohort.schema import names
from phenocourse.errors import InputError, suggestion
from phenocourse.files.names import positions
from phenocourse.sequence.forecasting import planned
from phenocourse.sequence.preparation import SequencePreparation

_RULE = re.compile(r"\s*(.+?)\s+if\s+(.+?)\s*(<=|>=|<|>)\s*(-?\d*\.?\d+)\s+else\s+(.+?)\s*")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Rule:
    """It reads the latest value of a `column`. With none yet, it takes the second of `values`."""

    treatment: int
    column: int
    test: str
    limit: float
    values: tuple[float, float]


@dataclass(frozen=True)
class Plan:
    """`fixed` is horizons by treatments, as they are stored; NaN where the last one goes on."""

    fixed: np.ndarray
    rules: list[Rule]

    @classmethod
    def of(cls, given: Any, preparation: SequencePreparation, horizons: int) -> Plan:
        schema, columns = preparation.schema, preparation.columns
        if not isinstance(given, Mapping):
            raise InputError("A plan maps treatments to values, such as {'dose': 0}.")
        fixed, rules = dict(given), []
        for name, words in given.items():
            if not (isinstance(words, str) and " if " in words):
                continue
            if not (rule := _RULE.fullmatch(words)):
                raise InputError(
                    f"A rule must look like '1 if glucose > 180 else 0', not {words!r}."
                )
            then, feature, test, limit, otherwise = rule.groups()
            known = [
                own
                for own, is_used in zip(columns.indicators.names, columns.is_modelled, strict=True)
                if is_used
            ]
            if (at := positions([feature], known)[0]) < 0:
                raise InputError(
                    f"The model has no feature {feature!r}. {suggestion(feature, known)}"
                )
            values = planned(preparation, {name: [then, otherwise]}, 1, 2)[0]
            (j,) = positions([name], names(schema.treatments))
            rules.append(
                Rule(
                    j,
                    columns.indicators.names.index(known[at]),
                    test,
                    float(limit),
                    tuple(values[:, j]),
                )
            )
            del fixed[name]
        return cls(planned(preparation, fixed, 1, horizons)[0], rules)

    @property
    def is_set(self) -> np.ndarray:
        """Which treatments it decides."""
        return ~np.isnan(self.fixed[0]) | np.isin(
            np.arange(self.fixed.shape[1]), [rule.treatment for rule in self.rules]
        )

    @property
    def changes(self) -> np.ndarray:
        """The horizons after which its schedule changes."""
        return np.flatnonzero((np.nan_to_num(np.diff(self.fixed, axis=0)) != 0).any(1))

    def given(self, horizon: int, last: np.ndarray, values: Mapping[int, np.ndarray]) -> np.ndarray:
        """On the way to this horizon, from the `last` treatments and the rules' columns."""
        found = np.where(np.isnan(self.fixed[horizon]), last, self.fixed[horizon])
        for rule in self.rules:
            found[:, rule.treatment] = np.where(
                _TESTS[rule.test](values[rule.column], rule.limit), *rule.values
            )
        return found
