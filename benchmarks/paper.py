"""The experiments of the MULTIPAR paper (Ren et al. 2022).

python paper.py [ranks] [weights] [phenotypes] [time] [tasks] [2012] [2019] [mimic-extract] [eicu]

By default it runs on PhysioNet 2012 and 2019. PHENOCOURSE_MIMIC_EXTRACT and PHENOCOURSE_EICU give
the paths of the paper's own data; without the second, eICU is its demo.

It prints Markdown. The grids below were fixed before any of it was run.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import scipy.sparse as sp
from common import machine
from paper_baselines import Inputs, factor_risks, lstm_risks
from paper_studies import OPEN_STUDIES, STUDIES, Study, labels_of, with_labels
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

import phenocourse as pc
from phenocourse.cohort.shard import dense, record_adder

SEEDS = range(3)
RANKS = (5, 10, 20, 30)
RANK = 20
WEIGHTINGS = {
    "equal": {"task_weights": "fixed"},
    "DWA": {"task_weights": "dwa"},
    **{f"SDW, m={m}": {"window": m} for m in (1, 3, 5, 8, 10)},
    **{f"SDW, C={c}": {"temperature": c} for c in (0.2, 1.0, 2.0)},
}
TASK_SEEDS = range(5)
LABELS_KEPT = (1.0, 0.3, 0.1)
EVENTS_KEPT = (1.0, 0.3)
FIT_RECORDS = 1000
TIMED_EPOCHS = 50


def table(title: str, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    print(f"\n**{title}**\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |", flush=True)


def over_seeds(runs: Iterable[Sequence[float]]) -> list[str]:
    """Mean ± standard deviation of each figure."""
    figures = np.array(list(runs))
    return [
        "" if np.isnan(mean) else f"{mean:.0f} ± {sd:.0f}" if mean > 1 else f"{mean:.3f} ± {sd:.3f}"
        for mean, sd in zip(figures.mean(0), figures.std(0, ddof=1), strict=True)
    ]


def risks(model: pc.MultiPar, cohort: pc.Cohort) -> dict[str, np.ndarray]:
    tables = {
        dynamic: (model.predict_over_time if dynamic else model.predict)(cohort)
        for dynamic in {task.dynamic for task in model.tasks_}
    }
    return {task.name: tables[task.dynamic][task.name].to_numpy() for task in model.tasks_}


def score(
    study: Study, task: str, found: dict, metric: Callable = average_precision_score
) -> float:
    static, dynamic = labels_of(study.test)
    labels = (static | dynamic)[task]
    return metric(labels[labels == labels], found[task][labels == labels])


def fits(study: Study, inputs: Inputs, scored: Callable[[pc.Cohort], np.ndarray]) -> list[float]:
    """FIT of normal scores on a hidden tenth of the test entries, then on those shown."""
    cohort = study.test[:FIT_RECORDS]
    (shard,) = cohort.shards
    truth = inputs.scores(cohort)
    is_hidden = np.random.default_rng(0).random(truth.shape) < 0.1
    shown = np.where(is_hidden, np.nan, dense(shard.features))
    # Sparse data has no gaps, so there a hidden count looks like a zero.
    gapped = replace(
        shard, features=sp.csr_array(np.nan_to_num(shown)) if shard.is_sparse else shown
    )
    errors = (truth - scored(replace(cohort, shards=(gapped,)))) ** 2
    return [1 - np.nansum(errors[at]) / np.nansum(truth[at] ** 2) for at in (is_hidden, ~is_hidden)]


def against_rank(study: Study) -> None:
    inputs = Inputs.fit(study.train)

    def scores(found: dict) -> list[float]:
        return [score(study, task, found) for task in study.tasks]

    def supervised(groups: list[list[str]], rank: int, seed: int) -> list[float]:
        models = [pc.MultiPar(rank, tasks, random_state=seed).fit(study.train) for tasks in groups]
        own = [
            fits(
                study,
                inputs,
                lambda c, m=m: inputs.scores(m.reconstruct(c)),
            )
            for m in models
        ]
        found = {task: risk for m in models for task, risk in risks(m, study.test).items()}
        return [*np.mean(own, axis=0), *scores(found)]

    def unsupervised(preset: str, rank: int, seed: int) -> list[float]:
        model = pc.Parafac2(rank, preset=preset, random_state=seed).fit(
            inputs.prepared(study.train)
        )
        own = fits(
            study,
            inputs,
            lambda c: inputs.preparation.columns.scaled_from(
                model.reconstruct(inputs.prepared(c)).shards[0].features
            ),
        )
        return [*own, *scores(factor_risks(study, inputs, model, seed))]

    methods = {
        "MultiPar": (supervised, [study.tasks]),
        "SinglePAR": (supervised, [[task] for task in study.tasks]),
        "SPARTan": (unsupervised, "spartan"),
        "COPA": (unsupervised, "copa"),
    }

    def lines() -> Iterable[list]:
        static, dynamic = labels_of(study.test)
        yield [
            "prevalence",
            "",
            "",
            "",
            *(f"{np.nanmean((static | dynamic)[t]):.3f}" for t in study.tasks),
        ]
        for rank, (name, (run, how)) in product(RANKS, methods.items()):
            yield [name, rank, *over_seeds(run(how, rank, seed) for seed in SEEDS)]
        runs = ([np.nan, np.nan, *scores(lstm_risks(study, inputs, seed))] for seed in SEEDS)
        yield ["LSTM", "", *over_seeds(runs)]

    header = ["", "rank", "hidden FIT", "shown FIT", *study.tasks]
    table(f"{study.name}: FIT and PR-AUC against rank", header, lines())


def task_weights(study: Study) -> None:
    def run(options: dict, seed: int) -> list[float]:
        model = pc.MultiPar(RANK, study.tasks, random_state=seed, **options).fit(study.train)
        found = risks(model, study.test)
        return [*(score(study, task, found) for task in study.tasks), model.result_.epochs]

    lines = ([name, *over_seeds(run(o, seed) for seed in SEEDS)] for name, o in WEIGHTINGS.items())
    table(f"{study.name}: PR-AUC by task weights", ["", *study.tasks, "epochs"], lines)


def phenotypes(study: Study) -> None:
    """Each phenotype's top features, with their means in the records that it dominates."""
    prepared, (shard,) = Inputs.fit(study.train).prepared(study.train), study.train.shards
    adder, values = record_adder(shard.offsets), dense(shard.features)
    means = np.ma.masked_invalid((adder @ np.nan_to_num(values)) / (adder @ ~np.isnan(values)))
    models = {"MultiPar": (pc.MultiPar(4, study.tasks), study.train)}
    models |= {f"SinglePAR: {t}": (pc.MultiPar(4, [t]), study.train) for t in study.tasks}
    models["COPA"] = pc.Parafac2(4, preset="copa"), prepared

    def described(model: pc.MultiPar | pc.Parafac2, cohort: pc.Cohort) -> Iterable[str]:
        dominant = stats.zscore(model.fit(cohort).transform(cohort)).argmax(1)
        for (number,), terms in model.phenotypes(3).group_by("phenotype", maintain_order=True):
            own = means[dominant == number - 1].mean(0).filled(np.nan)
            # COPA's features are prepared columns, whose names hold their directions already.
            words = [
                (name, way) if name in study.train.features else name.rsplit(" ", 1)
                for name, way in terms["feature", "direction"].rows()
            ]
            yield ", ".join(
                f"{n} {way} ({own[study.train.features.index(n)]:.3g})" for n, way in words
            )

    lines = ([name, *described(*pair)] for name, pair in models.items())
    table(f"{study.name}: phenotypes at rank 4", ["", *"1234"], lines)


def timing(study: Study) -> None:
    """Seconds for a fixed number of epochs, after a first fit has compiled those shapes."""

    def seconds(cohort: pc.Cohort, tasks: list[str]) -> str:
        model = pc.MultiPar(10, tasks, patience=TIMED_EPOCHS, refit=False, batch_size=128)
        model.set_params(max_epochs=1).fit(cohort)
        began = time.perf_counter()
        model.set_params(max_epochs=TIMED_EPOCHS).fit(cohort)
        assert model.result_.epochs == TIMED_EPOCHS
        return f"{time.perf_counter() - began:.1f}"

    def resized(share: float, copies: int) -> pc.Cohort:
        cohort = study.train[: round(share * len(study.train))]
        (shard,), own = cohort.shards, cohort.schema.features
        features = tuple(
            replace(v, name=f"{v.name} {n}", code="") for n in range(copies) for v in own
        )
        wider = replace(shard, features=shard.features[:, np.tile(range(len(own)), copies)])
        return replace(cohort, schema=replace(cohort.schema, features=features), shards=(wider,))

    cohorts = (resized(*size) for size in ((0.25, 1), (0.5, 1), (1, 1), (1, 2), (1, 4)))
    lines = (
        [len(c), len(c.features), seconds(c, [study.target]), seconds(c, study.tasks)]
        for c in cohorts
    )
    header = ["records", "features", "SinglePAR", "MultiPar"]
    table(f"{study.name}: seconds for {TIMED_EPOCHS} epochs at rank 10", header, lines)


def thinned(study: Study, labels_kept: float, events_kept: float, seed: int) -> pc.Cohort:
    """Records with the event are dropped, then whole records' labels are hidden."""
    rng, cohort = np.random.default_rng(seed), study.train
    static, dynamic = labels_of(cohort)
    has_event = static.get(study.target)
    if has_event is None:
        has_event = record_adder(cohort.shards[0].offsets) @ np.nan_to_num(dynamic[study.target])
    cohort = cohort[(has_event == 0) | (rng.random(len(cohort)) < events_kept)]
    is_hidden, (static, dynamic) = rng.random(len(cohort)) >= labels_kept, labels_of(cohort)
    for name in (study.target, *study.revealing):
        if name in static:
            static[name][is_hidden] = np.nan
        else:
            dynamic[name][is_hidden[cohort.shards[0].record_of_row]] = np.nan
    return with_labels(cohort, static, dynamic)


def several_tasks(study: Study) -> None:
    def run(cohort: pc.Cohort, helpers: list[str], seed: int) -> list[float]:
        model = pc.MultiPar(RANK, [study.target, *helpers], random_state=seed).fit(cohort)
        found = risks(model, study.test)
        return [
            score(study, study.target, found, m) for m in (average_precision_score, roc_auc_score)
        ]

    def line(labels_kept: float, events_kept: float) -> list[str]:
        cohorts = [thinned(study, labels_kept, events_kept, seed) for seed in TASK_SEEDS]
        one, several = (
            np.array([run(cohort, helpers, seed) for seed, cohort in enumerate(cohorts)])
            for helpers in ([], study.helpers)
        )
        cells = [f"{labels_kept:.0%}", f"{events_kept:.0%}"]
        for alone, gains in zip(one.T, (several - one).T, strict=True):
            low, high = stats.ttest_1samp(gains, 0).confidence_interval()
            cells += [f"{alone.mean():.3f}", f"{gains.mean():+.3f} ({low:+.3f} to {high:+.3f})"]
        return cells

    header = ["labels kept", "events kept", "PR-AUC alone", "gain", "AUROC alone", "gain"]
    lines = (line(*cell) for cell in product(LABELS_KEPT, EVENTS_KEPT))
    table(f"{study.name}: what other tasks add to {study.target}", header, lines)


EXPERIMENTS = {
    "ranks": against_rank,
    "weights": task_weights,
    "phenotypes": phenotypes,
    "time": timing,
    "tasks": several_tasks,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*EXPERIMENTS, *STUDIES}:
        sys.exit(f"Unknown: {unknown}.\n{__doc__}")
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    np.seterr(invalid="ignore")
    print(machine())
    for name in [name for name in sys.argv if name in STUDIES] or OPEN_STUDIES:
        loaded = STUDIES[name]()
        for chosen in [word for word in sys.argv if word in EXPERIMENTS] or EXPERIMENTS:
            EXPERIMENTS[chosen](loaded)
