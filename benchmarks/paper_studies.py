"""The cohorts of the MULTIPAR paper's experiments: its own two, and two that are open."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from common import DEATH, SEPSIS, data_file, physionet2019

import phenocourse as pc
from phenocourse.cohort.schema import Variable, names
from phenocourse.cohort.shard import carried_forward

RECORDS_2019 = 4000


@dataclass(frozen=True)
class Study:
    """`tasks` are scored. `helpers` join them where `target`'s labels are thinned.

    `revealing` are the outcomes that would give a hidden label of `target` away.
    """

    name: str
    train: pc.Cohort
    test: pc.Cohort
    tasks: list[str]
    target: str
    helpers: list[str]
    revealing: list[str]


def with_labels(
    cohort: pc.Cohort, static: dict[str, np.ndarray], dynamic: dict[str, np.ndarray]
) -> pc.Cohort:
    (shard,) = cohort.shards
    roles = {
        "static_outcomes": (static, len(shard)),
        "dynamic_outcomes": (dynamic, len(shard.times)),
    }
    variables = {
        r: tuple(Variable.numeric(*p) for p in own.items()) for r, (own, _) in roles.items()
    }
    values = {r: np.reshape([*own.values()], (len(own), n)).T for r, (own, n) in roles.items()}
    return replace(
        cohort, schema=replace(cohort.schema, **variables), shards=(replace(shard, **values),)
    )


def labels_of(cohort: pc.Cohort) -> list[dict[str, np.ndarray]]:
    """The static outcomes by name, then the dynamic ones."""
    (shard,) = cohort.shards
    return [
        dict(zip(names(cohort.schema.of(role)), shard.of(role).T.astype(float), strict=True))
        for role in ("static_outcomes", "dynamic_outcomes")
    ]


def icu_2012() -> Study:
    train, test = map(_stays_2012, "ab")
    tasks = [DEATH, "death in a year", "long stay", "ventilation"]
    revealing = ["death in a year", "long stay"]
    return Study("2012", train, test, tasks, DEATH, [*revealing, "SOFA", "SAPS-I"], revealing)


def sepsis_2019() -> Study:
    train, test = (_stays_2019(part[:RECORDS_2019].until(72)) for part in physionet2019())
    helpers = ["low pressure", "fever"]
    return Study("2019", train, test, [SEPSIS, *helpers], SEPSIS, helpers, [])


def mimic_extract() -> Study:
    if "PHENOCOURSE_MIMIC_EXTRACT" not in os.environ:
        sys.exit("Set PHENOCOURSE_MIMIC_EXTRACT to the path of all_hourly_data.h5.")
    train, test = pc.paper_study("mimic-extract", os.environ["PHENOCOURSE_MIMIC_EXTRACT"])
    target, *others = tasks = ["hospital_death", "icu_death", "readmission", "ventilation"]
    # Those who died are never readmitted.
    return Study("MIMIC-Extract", train, test, tasks, target, others, ["icu_death", "readmission"])


def eicu() -> Study:
    train, test = pc.paper_study(
        "eicu", os.environ.get("PHENOCOURSE_EICU") or data_file("eicu_demo")
    )
    # The baselines need a row in every record.
    train, test = (part[part.lengths > 0] for part in (train, test))
    target, *others = tasks = ["ventilation", "intubation", "dialysis"]
    return Study("eICU (concurrent)", train, test, tasks, target, others, ["intubation"])


OPEN_STUDIES = ("2012", "2019")
STUDIES: dict[str, Callable[[], Study]] = {
    "2012": icu_2012,
    "2019": sepsis_2019,
    "mimic-extract": mimic_extract,
    "eicu": eicu,
}


def _stays_2012(which: str) -> pc.Cohort:
    """Ventilation is what was charted in the last four hours; it and FiO2 are no inputs."""
    cohort = pc.read(
        data_file(f"physionet2012/set-{which}.tar.gz"),
        records=data_file(f"physionet2012/Outcomes-{which}.txt"),
    )
    cohort = cohort[cohort.lengths > 0]
    (shard,), (given, _) = cohort.shards, labels_of(cohort)
    charted = np.where(
        shard.features[:, cohort.features.index("MechVent")] == 1, shard.times, np.nan
    )
    latest = carried_forward(charted[:, None], shard.offsets)[:, 0]
    days = given["Length_of_stay"]
    static = {name: given[name] for name in (DEATH, "SOFA", "SAPS-I")} | {
        "death in a year": 1.0 * (given["Survival"] <= 365),
        "long stay": np.where(np.isnan(days), np.nan, days > 14),
    }
    kept = [j for j, name in enumerate(cohort.features) if name not in ("MechVent", "FiO2")]
    cohort = replace(
        cohort,
        schema=replace(cohort.schema, features=tuple(cohort.schema.features[j] for j in kept)),
        shards=(replace(shard, features=shard.features[:, kept]),),
    )
    return with_labels(cohort, static, {"ventilation": 1.0 * (shard.times - latest < 4)})


def _stays_2019(cohort: pc.Cohort) -> pc.Cohort:
    """The other tasks are the measurement six rows later, where there is one."""
    cohort = cohort[cohort.lengths > 0]
    (shard,), (_, given) = cohort.shards, labels_of(cohort)
    is_inside = np.roll(shard.record_of_row, -6) == shard.record_of_row
    later = np.where(is_inside[:, None], np.roll(shard.features, -6, axis=0), np.nan)
    pressure, temperature = (later[:, cohort.features.index(name)] for name in ("MAP", "Temp"))
    ahead = {
        "low pressure": np.where(np.isnan(pressure), np.nan, pressure < 65),
        "fever": np.where(np.isnan(temperature), np.nan, temperature >= 38),
    }
    return with_labels(cohort, {}, given | ahead)
