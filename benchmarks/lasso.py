"""The fused sparse group lasso: `speed`, `defaults`, `unseen` or `selection`.

`defaults` sees the training people alone. `unseen` scores the rest, with the defaults frozen.
"""

import sys
import time
from functools import partial

import numpy as np
import polars as pl
from common import data_file, machine
from sklearn.linear_model import LassoCV, RidgeCV

import phenocourse as pc
from phenocourse.evaluation import wording
from phenocourse.horizons import search
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares
from phenocourse.horizons.stability import STABLE
from phenocourse.simulate.horizons import progression

Lasso = partial(pc.FusedSparseGroupLasso, progress=False)
MARKERS = ["bili", "albumin", "protime", "platelet"]
PBC = [*MARKERS, "ast", "alk.phos", "chol", "ascites", "hepato", "spiders", "edema", "stage"]
ACTG = ["age", "wtkg", "hemo", "homo", "drugs", "karnof", "oprior", "z30", "preanti", "race"]
ACTG += ["gender", "str2", "strat", "symptom", "cd40", "cd80", "arms"]


def studies():
    """By name: the settings, the training people and the unseen third."""
    pbc = pc.read(
        data_file("cohorts/pbcseq.csv"),
        id="id",
        time="day",
        time_unit="days",
        features=PBC,
        covariates=["age", "sex"],
        treatments=["trt"],
    )
    actg = pc.read(
        data_file("cohorts/actg175.csv"),
        id="pidnum",
        features=ACTG,
        categorical=["arms", "strat"],
        outcomes=["cd420", "cd496"],
    )
    times = ["6 months", "12 months", "24 months", "36 months"]
    found = {f"pbcseq {m}": ({"marker": m, "times": times}, pbc) for m in MARKERS}
    found["actg175 CD4"] = {"outcomes": ["cd420", "cd496"], "marker": "cd40"}, actg
    for shape in ((300, 40, 4, 6), (450, 300, 6, 15), (300, 60, 4, 45)):
        name = "simulated {} by {} by {}, {} relevant".format(*shape)
        found[name] = {}, progression(*shape).cohort
    return {name: (settings, *cohort.split(1 / 3)) for name, (settings, cohort) in found.items()}


def timed(run, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def conic_objective(x, y, sparsity, fusion, grouping, solver):
    import cvxpy as cp

    weights, intercepts = cp.Variable((x.shape[1], y.shape[1])), cp.Variable(y.shape[1])
    error = sum(
        cp.sum_squares(x[known] @ weights[:, t] + intercepts[t] - y[known, t])
        for t, known in enumerate(~np.isnan(y.T))
    )
    penalty = (
        sparsity * cp.sum(cp.abs(weights))
        + fusion * cp.sum(cp.abs(cp.diff(weights, axis=1)))
        + grouping * cp.sum(cp.norm(weights, axis=1))
    )
    return cp.Problem(cp.Minimize(error / 2 + penalty)).solve(solver)


def speed():
    print(machine())
    cohort = progression(600, 300, 6, 15).cohort
    x, y = np.vstack(cohort.to_arrays()).astype(float), cohort.outcomes.drop("id").to_numpy()
    x = (x - x.mean(0)) / x.std(0)
    for penalties in ((50, 50, 50), (10, 10, 10), (1, 1, 1)):
        model = Lasso(**dict(zip(search.PENALTIES, penalties, strict=True)), halves=0)
        ours, _ = timed(partial(model.fit, cohort), 5)
        print(f"Penalties {penalties}, {model.coef_.any(0).sum()} selected: whole fit {ours:.3f} s")
        for solver in ("CLARABEL", "SCS"):
            theirs, objective = timed(partial(conic_objective, x, y, *penalties, solver))
            print(
                f"  cvxpy with {solver}: {theirs:.2f} s, {theirs / ours:.0f} times as long; ours "
                f"less its objective, relative: {model.result_.objective / objective - 1:.1e}"
            )
    for shape in ((300, 20, 4, 6), (600, 300, 6, 15), (200, 5000, 6, 10), (20_000, 100, 4, 20)):
        cohort = progression(*shape).cohort
        print(f"Default fit, {shape[:3]}: {timed(partial(Lasso().fit, cohort))[0]:.2f} s")


def defaults():
    """Nested cross-validation of the grids of proportions, as nMSE less that of the widest."""
    grids = {
        "5 by 5": ((0, 0.1, 0.5, 0.9, 1), (0, 0.1, 0.5, 2, 8)),
        "3 by 3": ((0.1, 0.5, 0.9), (0.1, 0.5, 2)),
        "2 by 3": ((0.2, 0.8), (0.1, 0.5, 2)),
        "2 by 2": ((0.2, 0.8), (0.2, 1)),
        "1 by 3": ((0.5,), (0.1, 0.5, 2)),
        "1 by 1": ((0.5,), (0.5,)),
        "no fusion": ((0.1, 0.5, 0.9), (0,)),
    }
    lines = []
    for name, (settings, train, _) in studies().items():
        examples = Lasso(**settings, halves=0).fit(train).examples(train)
        x, y = examples.x, examples.y - np.nanmean(examples.y, axis=0)
        y, rng = y / np.nanstd(y), np.random.default_rng(0)
        errors = {grid: np.zeros(y.shape) for grid in grids}
        for part in search.training_folds(y, examples.person, 5, rng):
            person = np.unique(examples.person[part], return_inverse=True)[1]
            folds = search.training_folds(y[part], person, 5, rng)
            for grid, (shares, fusions) in grids.items():
                mixes = search.usual_mixes(y.shape[1], shares, fusions)
                solver = Solver(Squares(x, y, part[None]), tolerance=1e-6)
                best = search.searched(x[part], y[part], folds, mixes).best
                solver.solve(best[:, None] / solver.squares.shares)
                errors[grid][~part] = (solver.predictions()[:, 0, 0].T - y)[~part] ** 2
        nmse = {grid: np.nanmean(own / np.nanvar(y, axis=0)) for grid, own in errors.items()}
        widest = nmse.pop("5 by 5")
        lines.append({"study": name, "5 by 5": widest} | {g: e - widest for g, e in nmse.items()})
    with pl.Config(float_precision=4, tbl_cols=-1, tbl_width_chars=150, fmt_str_lengths=50):
        print(pl.DataFrame(lines), pl.DataFrame(lines).mean())


def unseen():
    for name, (settings, train, test) in studies().items():
        model = Lasso(**settings, halves=0).fit(train)
        evaluation = pc.evaluate(model, test, train)
        print(f"{name}: {wording.title(evaluation)}")
        for subject, words in evaluation.findings.items():
            print(f"  {subject}: {words.split('. People')[0]}")
        known, x = model.examples(train), np.vstack(list(model.standardise_inputs(test)))
        y = model.targets(test).drop("id").to_numpy()
        for peer in (LassoCV(max_iter=10_000), RidgeCV(np.geomspace(0.01, 1e5, 40))):
            found = [peer.fit(known.x[t == t], t[t == t]).predict(x) for t in known.y.T]
            nmse = np.nanmean((np.transpose(found) - y) ** 2 / np.nanvar(y, axis=0))
            print(f"  nMSE of scikit-learn's {type(peer).__name__}: {nmse:.3f}")


def selection(seeds=20):
    for shape in ((200, 20, 4, 0), (200, 300, 4, 0), (400, 40, 4, 6), (600, 300, 6, 15)):
        counts = []
        for seed in range(seeds):
            truth = progression(*shape, random_state=100 + seed)
            model, is_true = Lasso().fit(truth.cohort), truth.weights.any(0)
            chosen = model.coef_.any(0), model.stability_.max(0) >= STABLE
            counts.append([(own & side).sum() for own in chosen for side in (is_true, ~is_true)])
            is_idle = (truth.weights == 0) & is_true
            counts[-1] += [(model.stability_[is_idle] >= STABLE).sum(), is_idle.sum()]
        words = "weights: {:.1f} true, {:.1f} false; stable: {:.1f} true, {:.2f} false"
        words += "; true features are stable at {:.1f} of the {:.0f} horizons with no effect"
        print(shape, words.format(*np.mean(counts, axis=0)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, defaults, unseen, selection)}
    for name in sys.argv[1:] or parts:
        parts[name]()
