"""Default MultiPar beside LightGBM on the test sets, with paired intervals; and stability."""

import time

import numpy as np
from common import (
    RANK,
    is_hourly,
    labels,
    lightgbm_risks,
    machine,
    peer_inputs,
    physionet2012,
    physionet2019,
    risks,
)
from sklearn.metrics import average_precision_score, roc_auc_score

import phenocourse as pc

REPLICATES = 1000
SEEDS = range(5)


def scores(
    outcomes: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    ranking = [
        f(outcomes, predicted, sample_weight=weights)
        for f in (roc_auc_score, average_precision_score)
    ]
    return np.array(
        [*ranking, np.average(outcomes, weights=weights) / np.average(predicted, weights=weights)]
    )


def interval(value: float, replicates: np.ndarray) -> str:
    low, high = np.quantile(replicates, [0.025, 0.975])
    return f"{value:.3f} ({low:.3f} to {high:.3f})"


def compare(title: str, train: pc.Cohort, test: pc.Cohort) -> pc.MultiPar:
    began = time.perf_counter()
    model = pc.MultiPar(RANK).fit(train)
    fitted = time.perf_counter()
    outcomes, ours = labels(test), risks(model, test)
    inputs, began_peer = peer_inputs(test), time.perf_counter()
    theirs = lightgbm_risks(peer_inputs(train), labels(train), inputs, is_hourly(train))
    print(
        f"\n{title}\n  one fit each: MultiPar {fitted - began:.1f} s, summaries and LightGBM "
        f"{time.perf_counter() - began_peer:.1f} s"
    )

    # Whole records are resampled, and both models meet the same draw.
    rng, lines = np.random.default_rng(0), test.lengths if is_hourly(test) else 1
    draws = (
        np.repeat(rng.multinomial(len(test), np.full(len(test), 1 / len(test))), lines)
        for _ in range(REPLICATES)
    )
    a, b = np.array(
        [[scores(outcomes, p, weights) for p in (ours, theirs)] for weights in draws]
    ).swapaxes(0, 1)
    mine, peer = scores(outcomes, ours), scores(outcomes, theirs)
    print(
        f"  AUROC {mine[0]:.3f} against {peer[0]:.3f}; difference "
        f"{interval(mine[0] - peer[0], a[:, 0] - b[:, 0])}"
    )
    print(
        f"  AUPRC {mine[1]:.3f} against {peer[1]:.3f}; ratio "
        f"{interval(mine[1] / peer[1], a[:, 1] / b[:, 1])}"
    )
    print(f"  observed/expected {interval(mine[2], a[:, 2])} against {peer[2]:.3f}")
    others = [
        scores(outcomes, risks(pc.MultiPar(RANK, random_state=seed).fit(train), test))
        for seed in SEEDS[1:]
    ]
    (low, high) = np.quantile([mine, *others], [0, 1], axis=0)
    print(
        f"  over {len(SEEDS)} seeds: AUROC {low[0]:.3f} to {high[0]:.3f}, AUPRC {low[1]:.3f} to "
        f"{high[1]:.3f}"
    )
    print(f"  FIT on hidden entries: {pc.evaluate(model, test).hidden_entry_fit}")
    return model


def planted() -> None:
    truth = pc.simulate.icu(3000, random_state=7)
    model = pc.MultiPar(len(truth.phenotypes)).fit(truth.cohort)
    cosines = list(truth.recovery(model.components_, model.columns_).values())
    print(f"\nPlanted ICU syndromes: mean cosine {np.mean(cosines):.3f}, lowest {min(cosines):.3f}")
    for noise, settings in (
        ("normal", {"preparation": "none"}),
        ("poisson", {"loss": "poisson"}),
        ("rayleigh", {"loss": "rayleigh"}),
    ):
        truth = pc.simulate.planted(2000, 60, 8, noise=noise, missing=0.3, random_state=7)
        model = pc.MultiPar(8, **settings).fit(truth.cohort)
        cosines = list(truth.recovery(model.components_, model.columns_).values())
        print(
            f"Planted overlapping factors, {settings}: mean cosine {np.mean(cosines):.3f}, lowest "
            f"{min(cosines):.3f}"
        )


def main() -> None:
    print(machine())
    planted()
    a, b = physionet2012("a"), physionet2012("b")
    on_a, on_b = compare("Death, PhysioNet 2012 set a to set b", a, b), pc.MultiPar(RANK).fit(b)
    cosines = pc.simulate.matched_cosines(on_a.components_, on_b.components_)
    zeros = [(model.components_ == 0).mean() for model in (on_a, on_b)]
    print(
        f"  phenotypes of sets a and b: mean cosine {cosines.mean():.3f}, median "
        f"{np.median(cosines):.3f}, lowest {cosines.min():.3f}"
    )
    print(f"  zeros in V: {zeros[0]:.1%} and {zeros[1]:.1%}")
    U, S, _ = on_a.factors(b)
    pairs = S[:, :, None] * S[:, None, :]
    grams = pairs * [u.T @ u / len(u) for u in U]
    deviation = ((grams - pairs * on_a.phi_) ** 2).sum() / (grams**2).sum()
    print(f"  relative squared deviation from the PARAFAC2 condition on set b: {deviation:.3f}")
    published = risks(pc.MultiPar(RANK, solver="alternating").fit(a), b)
    print(f"  alternating solver, AUROC, AUPRC and O/E: {scores(labels(b), published).round(3)}")
    compare("Hourly sepsis, PhysioNet 2019 hospital A, every fifth record unseen", *physionet2019())


if __name__ == "__main__":
    main()
