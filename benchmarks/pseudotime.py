"""Pseudotime beside the first principal component and scanpy's diffusion pseudotime.

python benchmarks/pseudotime.py [real] [simulated] [noisy] [errors] [speed]

scanpy's figures are left out if it is not installed.
"""

import sys
import time
import warnings
from importlib.util import find_spec

import numpy as np
import polars as pl
from common import data_file
from scipy.stats import spearmanr

import phenocourse as pc
from phenocourse.simulate.paths import SHAPES, paths

BARE = {"refits": 0, "test_features": False}
HAS_SCANPY = find_spec("scanpy") is not None
REAL = {"hsmm": ("expression.csv.gz", "Hours"), "guo2010": ("expression.csv", "obstime")}
KINDS = {
    "clean": {"records": 300, "features": 5, "noise": 0.15},
    "noisy": {"records": 500, "features": 30, "noise": 1},
    "counts": {"records": 400, "features": 60, "unrelated": 60, "counts": True},
    "nuisance": {"records": 300, "features": 100, "noise": 1, "nuisance": 0.6},
    "swamped": {"records": 300, "features": 100, "noise": 1, "nuisance": 3},
}
# Like a qPCR time course: 45 genes and 640 cells at 8 time points.
COURSE = {"records": 640, "features": 45, "time_points": 8}
NOISY_KINDS = {
    "heavy tails": COURSE | {"noise": 4, "heavy_tails": True},
    "dropout": COURSE | {"noise": 2, "dropout": 0.3, "size_factor": 0.6},
    "batches": COURSE | {"noise": 1.5, "batch_effect": 0.7},
    "everything": COURSE
    | {"noise": 2.5, "heavy_tails": True, "dropout": 0.25, "size_factor": 0.8}
    | {"batch_effect": 0.4, "nuisance": 1},
}
SUBSET_COUNT = 10
# None of these had a part in choosing the defaults.
SEEDS = range(100, 103)


def diffusion(values, roots):
    """scanpy's defaults, on standardised values. An unreachable sample comes last."""
    import scanpy as sc

    sc.settings.verbosity = 0
    data = sc.AnnData(values.astype(np.float32))
    sc.pp.scale(data)
    if data.n_vars > 50:
        sc.pp.pca(data)
    # Exact, as by default on small data. The approximate search of 1.11.5 fails on sparse arrays.
    sc.pp.neighbors(data, transformer="sklearn")
    sc.tl.diffmap(data)
    for root in roots:
        data.uns["iroot"] = root
        sc.tl.dpt(data)
        yield data.obs["dpt_pseudotime"].to_numpy().copy()


def placed(cohort, roots, **options):
    root = [cohort.ids[at] for at in np.atleast_1d(roots)]
    return pc.Pseudotime(root, **BARE, **options).fit(cohort).predict(cohort)


def agreement(pseudotime, truth):
    return spearmanr(pseudotime, truth).statistic


def build_cohort(values):
    return pc.Cohort.from_arrays(list(values[:, None]))


def score_first_component(values, truth):
    """Return the correlation for standardised values, with the sign that favours the baseline."""
    scores = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    return abs(agreement(np.linalg.svd(scores, full_matrices=False)[0][:, 0], truth))


def print_means(rows, *keys):
    with pl.Config(tbl_rows=50, tbl_cols=20, tbl_width_chars=200, float_precision=2):
        print(pl.DataFrame(rows).group_by(*keys, maintain_order=True).mean(), flush=True)


def generate_real_sets():
    """Yield a name, the values, the values for the baselines, and the known times or stages."""
    rng = np.random.default_rng(0)
    for name, (file, clock) in REAL.items():
        table = pl.read_csv(data_file(f"{name}/{file}"), infer_schema_length=None)
        cells = pl.read_csv(data_file(f"{name}/cells.csv")).select("cell", clock)
        truth = table.select("cell").join(cells, "cell", maintain_order="left")[clock].to_numpy()
        if name == "hsmm":
            genes = pl.read_csv(data_file("hsmm/genes.csv")).filter("top_variable")
            values = table.select(*genes["gene_id"]).to_numpy().astype(float)
            yield name, values, np.log1p(values), truth
            for _ in range(SUBSET_COUNT):
                subset = values[:, rng.permutation(values.shape[1])[:45]]
                yield "hsmm, 45 genes", subset, np.log1p(subset), truth
        else:
            values = table.drop("cell").to_numpy().astype(float)
            yield name, values, values, truth
            for _ in range(SUBSET_COUNT):
                subset = values[:, rng.permutation(values.shape[1])[:24]]
                subset = subset + subset.std(0) * rng.normal(size=subset.shape)
                yield "guo2010, 24 noisy genes", subset, subset, truth
    table = pl.read_csv(data_file("cohorts/hcv.csv"), null_values="NA", infer_schema_length=None)
    table = table.filter(~pl.col("Category").str.starts_with("0s"))
    values = table[:, 4:].to_numpy()
    yield "hcv", values, np.log1p(values), table["Category"].str.head(1).cast(int).to_numpy()
    table = pl.read_csv(data_file("cohorts/pbc.csv"), null_values="NA", infer_schema_length=None)
    table = table.drop_nulls("stage")
    values = table[:, "bili":"protime"].to_numpy()
    yield "pbc", values, np.log1p(values), table["stage"].to_numpy()


def real():
    rows, rng = [], np.random.default_rng(0)
    for name, values, logged, truth in generate_real_sets():
        cohort, is_early = build_cohort(values), truth == truth.min()
        early = np.flatnonzero(is_early)
        scores = (logged[early] - np.nanmean(logged[early], 0)) / np.nanstd(logged, 0)
        central = early[np.nanmean(np.square(scores), 1).argmin()]
        group = placed(cohort, early)
        order, shuffled = group["pseudotime"].to_numpy(), rng.permutation(len(values))
        other = placed(
            build_cohort(values[shuffled]), np.flatnonzero(is_early[shuffled]), random_state=1
        )
        kept = np.sort(shuffled[len(values) // 10 :])
        smaller = placed(build_cohort(values[kept]), np.flatnonzero(is_early[kept]))
        row = {
            "data": name,
            "component": score_first_component(logged, truth),
            "group": agreement(order, truth),
            "central": agreement(placed(cohort, central)["pseudotime"], truth),
            "later only": agreement(order[~is_early], truth[~is_early]),
            "branches": group["branch"].max(),
            "reseeded": agreement(order[shuffled], other["pseudotime"]),
            "same branches": float(group["branch"].max() == other["branch"].max()),
            "90% of rows": agreement(order[kept], smaller["pseudotime"]),
        }
        if name in REAL:
            for option in ({"follow_root": False}, {"method": "monocle"}):
                result = placed(cohort, early, **option)["pseudotime"]
                print(f"{name}, {option}: {agreement(result, truth):.2f}")
            if HAS_SCANPY:
                print(f"{name}, scanpy: {agreement(next(diffusion(logged, [central])), truth):.2f}")
        rows.append(row)
    print_means(rows, "data")


def score_simulation(shape, options, seed, with_peers):
    truth = paths(shape, random_state=seed, **options)
    cohort, values = truth.cohort, np.vstack(truth.cohort.to_arrays())
    values = np.log1p(values) if options.get("counts") else values
    early = np.flatnonzero(truth.time <= np.quantile(truth.time, 0.1))
    if not options.get("time_points"):
        early = early[np.argsort(truth.time[early])]
    record, group = np.random.default_rng(seed).choice(early), placed(cohort, early)
    orders = {"group": group["pseudotime"], "record": placed(cohort, record)["pseudotime"]}
    if with_peers:
        orders["monocle"] = placed(cohort, record, method="monocle")["pseudotime"]
    if with_peers and HAS_SCANPY:
        orders["scanpy"] = next(diffusion(values, [record]))
    return {
        "component": score_first_component(values, truth.time),
        **{name: agreement(order, truth.time) for name, order in orders.items()},
        "right count": float(group["branch"].max() == truth.branch.max()),
        "too many": float(group["branch"].max() > truth.branch.max()),
    }


def simulated():
    rows = [
        {"kind": kind} | score_simulation(shape, options, seed, with_peers=True)
        for kind, options in KINDS.items()
        for shape in SHAPES[:-1]
        for seed in SEEDS
    ]
    print_means(rows, "kind")


def noisy():
    rows = [
        {"kind": kind, "shape": shape} | score_simulation(shape, options, seed, with_peers=False)
        for kind, options in NOISY_KINDS.items()
        for shape in ("line", "waves", "fork")
        for seed in SEEDS
    ]
    print_means(rows, "shape", "kind")


def errors(repeats=40):
    """The mean share of false ones among the features said to change."""
    settings = {
        "pure noise": {"shape": "noise", "records": 200, "features": 1, "unrelated": 49},
        "sparse counts of pure noise": {
            "shape": "noise",
            "records": 200,
            "features": 1,
            "unrelated": 299,
            "counts": True,
        },
        "a fork, and 200 unrelated counts": {"records": 200, "unrelated": 200, "counts": True},
    }
    for name, options in settings.items():
        shares = []
        for seed in range(repeats):
            cohort = paths(random_state=seed, **options).cohort
            model = pc.Pseudotime("phase=early", refits=0).fit(cohort)
            found = model.changing_features().filter("changes")["feature"]
            is_false = found.str.starts_with("unrelated") | (options.get("shape") == "noise")
            shares.append(is_false.mean() or 0)
        print(f"{name}: {np.mean(shares):.3f} ± {np.std(shares) / np.sqrt(repeats):.3f}")


def speed():
    truth = paths("fork", 100_000, 50)
    cohort, first = truth.cohort, int(truth.time.argmin())
    runs = {
        "default": lambda: pc.Pseudotime("phase=early").fit(cohort).predict(cohort)["pseudotime"],
        "no refits": lambda: placed(cohort, first)["pseudotime"],
        "monocle, no refits": lambda: placed(cohort, first, method="monocle")["pseudotime"],
    }
    if HAS_SCANPY:
        runs["scanpy"] = lambda: next(diffusion(np.vstack(cohort.to_arrays()), [first]))
    for name, run in runs.items():
        start = time.process_time()
        order = run()
        seconds = time.process_time() - start
        print(
            f"{name}: {seconds:.1f} s, correlation {agreement(order, truth.time):.3f}", flush=True
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (real, simulated, noisy, errors, speed):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
