"""Simulated cohorts in which what another treatment would have done is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, ndtr, ndtri

from phenocourse.cohort import Cohort

# From the row, and the treatments that would be chosen there, to those that are given.
Policy = Callable[[int, np.ndarray], np.ndarray]
# Features and treatments as records by rows by columns, and when each record ended, in rows.
Course = tuple[np.ndarray, np.ndarray, np.ndarray]

LARGEST_TUMOUR = 1150.0


@dataclass(frozen=True)
class Treated:
    cohort: Cohort
    _run: Callable[[Policy], Course]

    def under(self, plan: Any, origin: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The same people and luck, with `plan` (steps by treatments) from the row `origin`.

        Returns the features as records by steps by features, and who is then still alive.
        """
        plan = np.asarray(plan, float).reshape(len(plan), -1)
        steps = range(origin, origin + len(plan))
        values, _, ends = self._run(
            lambda row, usual: 0 * usual + plan[row - origin] if row in steps else usual
        )
        return values[:, origin + 1 : steps.stop + 1], ends[:, None] > np.array(steps) + 1


def confounded(records: int = 2000, random_state: int | None = 0, deaths: bool = False) -> Treated:
    """Glucose over 12 visits. A drug lowers it, but goes to those in whom it is high.

    With `deaths`, those in whom it is high also die sooner.
    """
    rng, rows = np.random.default_rng(random_state), 12
    level, shocks, errors = rng.normal(size=records), *rng.normal(size=(2, rows, records))
    luck, frailty = rng.random((rows, records)), rng.exponential(size=records)

    def run(policy: Policy) -> Course:
        true, spent, ends, found = (
            level + 0.6 * shocks[0],
            np.zeros(records),
            np.full(records, np.inf),
            [],
        )
        for row in range(rows):
            seen = true + 0.3 * errors[row]
            drug = policy(row, (luck[row] < expit(1.5 * seen))[:, None] * 1.0)
            found.append((150 + 20 * seen[:, None], drug))
            rate = 0.025 * np.exp(0.7 * true) * deaths + 1e-300
            ends = np.where(
                (spent < frailty) & (spent + rate >= frailty),
                row + ((frailty - spent) / rate).clip(0, 1),
                ends,
            )
            spent = spent + rate
            true = level + 0.7 * (true - level) - 0.35 * drug[:, 0] + 0.4 * shocks[(row + 1) % rows]
        return _course(found, ends)

    return _treated(run, ["glucose"], ["drug"], {}, deaths)


def tumour(records: int = 1000, confounding: float = 0.0, random_state: int | None = 0) -> Treated:
    """Lung tumours over 60 days under chemotherapy and radiotherapy (Geng and others).

    The volume is in cm³. A record ends at death, at 13 cm, or at cure.
    """
    rng, rows = np.random.default_rng(random_state), 60
    weights = np.array([1432, 128, 1306, 7248, 12840])
    stage = rng.choice(5, records, p=weights / weights.sum())
    mean, spread = np.array([[1.72, 1.96, 1.91, 2.76, 3.86], [4.70, 1.63, 9.40, 6.87, 8.82]])[
        :, stage
    ]
    low, high = (ndtr((np.log(end) - mean) / spread) for end in (0.3, np.where(stage, 13, 5)))
    first = np.pi / 6 * np.exp(mean + spread * ndtri(rng.uniform(low, high))) ** 3
    across = 0.87 * 0.168 * 0.00723
    pairs = rng.multivariate_normal(
        [0.0398, 7e-5], [[0.168**2, across], [across, 0.00723**2]], 5 * records + 100
    )
    (alpha, rho), kind = pairs[(pairs > 0).all(1)][:records].T, rng.integers(1, 4, records)
    alpha, chemo_kill = (
        alpha + 0.00398 * (kind == 1),
        rng.normal(0.028, 0.0007, records) + 0.0028 * (kind == 3),
    )
    noise, luck = rng.normal(0, 0.01, (rows, records)), rng.random((rows, records, 3))

    def run(policy: Policy) -> Course:
        volume, drug, ends, diameters, found = (
            first,
            np.zeros(records),
            np.full(records, np.inf),
            [],
            [],
        )
        for row in range(rows):
            diameters.append(np.cbrt(6 / np.pi * volume))
            chance = expit(confounding * (np.mean(diameters[-15:], axis=0) - 6.5) / 13)
            given = policy(row, (luck[row, :, :2] < chance[:, None]) * 1.0)
            found.append((volume[:, None], given))
            drug, dose = drug / 2 + 5 * given[:, 0], 2 * given[:, 1]
            growth = (
                rho * np.log(np.pi / 6 * 30**3 / volume.clip(1e-30))
                - chemo_kill * drug
                - alpha * dose * (1 + dose / 10)
            )
            after = (volume * (1 + growth + noise[row])).clip(0, LARGEST_TUMOUR)
            after *= luck[row, :, 2] >= np.exp(-5.8e8 * after)
            volume = np.where(np.isinf(ends), after, volume)
            ends = np.where(np.isinf(ends) & (volume % LARGEST_TUMOUR == 0), row + 1.5, ends)
        return _course(found, ends)

    return _treated(
        run,
        ["volume"],
        ["chemotherapy", "radiotherapy"],
        {"type": kind.astype(str)},
        False,
        categorical=["type"],
        time_unit="days",
    )


def claims(records: int = 5000, random_state: int | None = 0) -> Treated:
    """Diabetes-like claims: 18 quarters, 48 flags and 8 drugs, which go to those with high tests.

    Sugar damages four organs once it is over a threshold, and some codes need two organs.
    """
    design, rng, rows = np.random.default_rng(48), np.random.default_rng(random_state), 18
    one, other, rarity = (
        design.integers(4, size=44),
        design.integers(4, size=44),
        design.uniform(2.5, 4.5, 44),
    )
    potency, is_joint = design.uniform(0.2, 0.6, 8), np.arange(44) % 2
    level, weakness = rng.normal(size=records), rng.gamma(1, 0.25, (records, 4))
    shocks, luck = rng.normal(size=(rows, records)), rng.random((rows, records, 56))

    def run(policy: Policy) -> Course:
        sugar, damage, drugs, found = level, weakness, np.zeros((records, 8)), []
        for row in range(rows):
            harm = np.tanh(damage)
            codes = 5 * harm[:, one] * np.where(is_joint, harm[:, other], 1) - rarity
            tests = np.c_[2.5 * sugar - 1, 2 * sugar - 2, -2.5 * sugar - 1, 1 - 2 * sugar**2]
            flags = (luck[row, :, :48] < expit(np.c_[tests, codes])) * 1.0
            starts = expit(-3.5 + 1.5 * flags[:, :2].sum(1, keepdims=True) - 0.3 * np.arange(8))
            drugs = policy(row, (luck[row, :, 48:] < np.where(drugs, 0.8, starts)) * 1.0)
            found.append((flags, drugs))
            damage = 0.97 * damage + weakness * (sugar[:, None] - 0.3).clip(0, 2)
            sugar = (
                0.7 * sugar
                + 0.3 * (level + 0.05 * row)
                - 0.6 * np.tanh(drugs @ potency)
                + 0.3 * shocks[row]
            )
        return _course(found, np.full(records, np.inf))

    features = [
        "A1c high",
        "glucose high",
        "glucose low",
        "A1c at target",
        *(f"code {n}" for n in range(1, 45)),
    ]
    return _treated(run, features, [f"drug {n}" for n in range(1, 9)], {}, False)


def _course(rows: list[tuple[np.ndarray, np.ndarray]], ends: np.ndarray) -> Course:
    values, given = (np.stack(part, axis=1) for part in zip(*rows, strict=True))
    return values, given, ends


def _treated(
    run: Callable[[Policy], Course],
    features: list[str],
    treatments: list[str],
    covariates: dict[str, Any],
    deaths: bool,
    **options: Any,
) -> Treated:
    values, given, ends = run(lambda _, usual: usual)
    last = values.shape[1] - 1
    lengths = np.ceil(np.minimum(ends, last + 1)).astype(int)
    if deaths:
        options |= {
            "outcomes": {"death": ends <= last},
            "event": "death",
            "follow_up": np.minimum(ends, last),
        }
    cohort = Cohort.from_arrays(
        [own[:n] for own, n in zip(values, lengths, strict=True)],
        features,
        treatments={
            name: [own[:n, j] for own, n in zip(given, lengths, strict=True)]
            for j, name in enumerate(treatments)
        },
        covariates=covariates,
        ids=range(1, len(values) + 1),
        **options,
    )
    return Treated(cohort, run)
