import itertools
import math

import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed, numbers
from scipy.special import logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import phenocourse as pc
from phenocourse.tensor.multipar.attribution import Coalitions


def test_planted_syndromes_are_found_and_named(model, simulation):
    assert model.result_.converged
    assert min(simulation.recovery(model.components_, model.columns_).values()) >= 0.95
    assert (model.components_ == 0).mean() >= 0.8
    assert {"bilirubin high", "ALT high", "albumin low"} in [
        set(name.split(", ")) for name in model.names_
    ]


def test_risks_come_close_to_the_true_ones(model):
    truth = pc.simulate.icu(3000, 3)
    deaths, risks = truth.cohort.outcomes["death"], model.predict(truth.cohort)["death"].to_numpy()
    assert roc_auc_score(deaths, risks) > roc_auc_score(deaths, truth.risks) - 0.06
    assert 0.85 < deaths.sum() / risks.sum() < 1.15


def test_training_predictions_add_up_to_the_outcomes(model, train):
    scores = pc.evaluate(model, train)
    assert scores.data == "training"
    assert_close([s["observed_over_expected"] for s in scores.outcomes.values()], 1, 1e-3)


def test_evaluation_equals_scikit_learn_on_known_labels(model, unseen):
    gapped = changed(unseen, static_outcomes=lambda y: np.r_[y[:50] * np.nan, y[50:]])
    evaluation = pc.evaluate(model, gapped)
    pair = unseen.outcomes["death"][50:], model.predict(unseen)["death"][50:]
    scores = evaluation.outcomes["death"]
    assert (evaluation.data, scores["labels"]) == ("overlap unchecked", 250)
    assert_close(
        [scores[m] for m in ("auroc", "auprc", "brier")],
        [f(*pair) for f in (roc_auc_score, average_precision_score, brier_score_loss)],
    )
    assert evaluation.outcomes["vasopressor"]["auroc"] > 0.9


def test_hidden_entries_are_really_hidden(model, unseen):
    rng = np.random.default_rng(0)
    noise = changed(unseen, features=lambda x: rng.permuted(x, axis=0))
    assert pc.evaluate(model, unseen).hidden_entry_fit["model"] > 0.2
    assert pc.evaluate(model, noise).hidden_entry_fit["model"] < 0


def test_factors_equal_the_encoder_s_formula(model, unseen):
    U, S, V = model.factors(unseen[:5])
    for k in range(5):
        X, _ = model.preparation_.columns.prepare(unseen[k].shards[0])
        Z = X @ V @ np.linalg.inv(V.T @ V + 0.1 * np.eye(6))
        assert_close(U[k] * S[k], Z, 1e-4)
        measured = ~np.isnan(unseen[k].to_arrays()[0]).all(1)
        assert_close(S[k], np.sqrt((Z[measured] ** 2).mean(0)), 1e-4)
        assert_close(numbers(model.trajectories(unseen[k]))[:, 1:], Z, 1e-4)
    assert (V >= 0).all()


def test_the_parafac2_penalty_brings_records_to_one_phi():
    train = pc.simulate.planted().cohort

    def deviation(weight):
        model = pc.MultiPar(4, [], preparation="none", parafac2=weight).fit(train)
        U, S, _ = model.factors(train)
        return (
            np.mean(
                [
                    (np.outer(s, s) * (u.T @ u / len(u) - model.phi_)) ** 2
                    for u, s in zip(U, S, strict=True)
                ]
            )
            / np.mean(S**2) ** 2
        )

    assert deviation(10) < 0.5 * deviation(0)


def test_the_alternating_solver_meets_the_parafac2_condition(alternating, unseen, simulation):
    U, S, _ = alternating.factors(unseen[:20])
    for u, rows in zip(U, unseen[:20].to_arrays(), strict=True):
        u = u[~np.isnan(rows).all(1)]
        assert_close(u.T @ u / len(u), alternating.phi_, 1e-3)
    assert (S >= 0).all()
    assert (
        np.mean(list(simulation.recovery(alternating.components_, alternating.columns_).values()))
        > 0.9
    )
    assert pc.evaluate(alternating, unseen).outcomes["death"]["auroc"] > 0.72


@pytest.mark.parametrize("name", ["model", "alternating"])
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_labels_move_the_phenotypes(request, name, train):
    model = request.getfixturevalue(name)
    permuted = changed(train, static_outcomes=np.random.default_rng(0).permutation)
    assert (
        np.abs(
            pc.MultiPar(**model.get_params()).fit(permuted).components_ - model.components_
        ).max()
        > 0.01
    )


def test_phenotype_means_equal_a_plain_query(model, train):
    S = model.transform(train)
    dominant = ((S - S.mean(0)) / S.std(0)).argmax(1) + 1
    by_record = train.to_long().group_by("id", "feature").agg(pl.col("value").mean())
    for term in model.phenotypes(2).iter_rows(named=True):
        members = [id for id, r in zip(train.ids, dominant, strict=True) if r == term["phenotype"]]
        expected = by_record.filter(
            pl.col("id").is_in(members), pl.col("feature") == term["feature"]
        )["value"].mean()
        assert term["mean"] == pytest.approx(expected, rel=0.1)
        assert (term["mean"] > term["overall_mean"]) == (term["direction"] == "high")
        assert term["share"] == pytest.approx(len(members) / len(train), abs=0.005)


def test_explanations_add_up_to_the_logit(model, unseen):
    cohort = unseen[:20]
    parts = model.explain(cohort)
    totals = (
        parts.group_by("id", "outcome", maintain_order=True)
        .agg(pl.col("contribution").sum())
        .pivot("outcome", index="id")
    )
    last = model.predict_over_time(cohort).group_by("id", maintain_order=True).last()
    assert_close(totals["death"], logit(model.predict(cohort)["death"].to_numpy()), 1e-4)
    assert_close(totals["vasopressor"], logit(last["vasopressor"].to_numpy()), 1e-4)
    size = (
        parts.filter(outcome="vasopressor", kind="phenotype")
        .group_by("term")
        .agg(pl.col("contribution").std())
    )
    assert (
        "pressure low" in size.sort("contribution")["term"][-1]
        or "heart rate" in size.sort("contribution")["term"][-1]
    )


def test_contributions_equal_enumerated_shapley_values():
    def value(x):
        return 1 + 2 * x[0] - x[1] + 3 * x[0] * x[2] + x[1] * x[3]

    expected = np.zeros(4)
    for order in itertools.permutations(range(4)):
        shown = np.zeros(4)
        for player in order:
            before = value(shown)
            shown[player] = 1
            expected[player] += (value(shown) - before) / math.factorial(4)
    coalitions = Coalitions(2, np.array([0]), 1)
    logits = value(np.column_stack(coalitions.masks).T)[:, None, None]
    assert_close(coalitions.contributions(logits)[0, 0], [1, *expected])


def test_history_holds_weights_that_sum_to_the_number_of_tasks(model):
    weights = model.history_.pivot("task", index="epoch", values="weight").drop("epoch")
    assert weights.columns == ["reconstruction", "death", "vasopressor"]
    assert_close(weights.sum_horizontal(), 3)
    assert_close(weights[:2].to_numpy(), 1)
    assert np.ptp(weights.row(2)) > 0.01


def test_a_linear_head_on_frozen_strengths_equals_logistic_regression():
    cohort = pc.simulate.planted(600, 12, 3).cohort
    settings = {
        "solver": "alternating",
        "static_head": "linear",
        "ridge": 0,
        "validation": 0,
        "task_weights": "fixed",
        "patience": 20,
        "max_epochs": 40,
    }
    with pytest.warns(pc.ConvergenceWarning):
        model = pc.MultiPar(3, **settings).fit(cohort)
    S = model.transform(cohort)
    peer = LogisticRegression(alpha=1e-6).fit(S, cohort.outcomes["event"])
    assert (
        np.abs(model.predict(cohort)["event"].to_numpy() - peer.predict_proba(S)[:, 1]).max() < 0.02
    )


@pytest.mark.parametrize(
    ("noise", "missing", "settings"),
    [
        ("normal", 0.3, {}),
        ("normal", 0.3, {"preparation": "none"}),
        ("normal", 0.0, {"preparation": "none", "outcomes": []}),
        ("poisson", 0.0, {}),
        ("poisson", 0.0, {"loss": "poisson"}),
        ("rayleigh", 0.3, {"loss": "rayleigh"}),
    ],
)
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_every_loss_recovers_planted_factors(noise, missing, settings):
    truth = pc.simulate.planted(900, noise=noise, missing=missing)
    model = pc.MultiPar(4, max_epochs=40, **settings).fit(truth.cohort[:500])
    V = model.components_
    if len(V) > 30:
        # Normal scores hide each feature's scale, so only which features belong can be compared.
        members = [
            [f"{f} high" in t for t in truth.phenotypes.values()] for f in truth.cohort.features
        ]
        assert pc.simulate.matched_cosines(np.array(members, float), V[:30] + V[30:60]).mean() > 0.9
    else:
        assert np.mean(list(truth.recovery(V, model.columns_).values())) >= 0.95
    scores = pc.evaluate(model, truth.cohort[500:])
    assert scores.hidden_entry_fit["model"] > scores.hidden_entry_fit["feature_means"]
    assert all(s["auroc"] > 0.75 for s in scores.outcomes.values())


@pytest.mark.parametrize("solver", ["encoder", "alternating"])
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_exact_parafac2_data_gives_back_its_factors(solver):
    rng = np.random.default_rng(0)
    V = (rng.random((20, 3)) < 0.45) * rng.uniform(0.5, 1.5, (20, 3))
    V /= np.linalg.norm(V, axis=0)
    H, S = np.linalg.cholesky(0.7 * np.eye(3) + 0.3).T, rng.uniform(0.5, 3, (300, 3))
    bases = [np.linalg.qr(rng.normal(size=(n, 3)))[0] * n**0.5 for n in rng.integers(5, 12, 300)]
    slices = [Q @ H * s @ V.T for Q, s in zip(bases, S, strict=True)]
    gapped = pc.Cohort.from_arrays([np.where(rng.random(x.shape) < 0.2, np.nan, x) for x in slices])
    model = pc.MultiPar(3, solver=solver, preparation="none").fit(gapped[:200])
    assert pc.simulate.matched_cosines(V, model.components_).mean() > 0.95
    assert pc.simulate.matched_cosines(S[200:], model.transform(gapped[200:])).mean() > 0.95
    error = np.vstack(model.reconstruct(gapped[200:]).to_arrays()) - np.vstack(slices[200:])
    assert (error**2).sum() < 0.03 * (np.vstack(slices[200:]) ** 2).sum()


def test_multi_class_continuous_and_partly_missing_outcomes():
    rng = np.random.default_rng(0)
    level = rng.gamma(2, 1, (1200, 3))
    slices = [np.repeat(one, 2) + rng.normal(0, 0.3, (5, 6)) for one in level]
    classes, days = np.array(["heart", "kidney", "lung"])[level.argmax(1)], 100 + 20 * level[:, 0]
    outcomes = {
        "organ": classes,
        "days": np.where(rng.random(1200) < 0.5, np.nan, days),
        "coded": 1 + (level[:, 1] > 2),
        "lab": [s[:, 2] for s in slices],
    }
    cohort = pc.Cohort.from_arrays(slices, outcomes=outcomes)
    model = pc.MultiPar(6, dynamic_head="lstm", task_weights="dwa").fit(cohort[:800])
    predictions, scores = model.predict(cohort[800:]), pc.evaluate(model, cohort[800:]).outcomes
    assert (predictions["organ"].to_numpy() == classes[800:]).mean() > 0.85
    assert min(scores["days"]["r2"], scores["lab"]["r2"], scores["coded=2"]["auroc"]) > 0.85
    respelt = {"organ": np.char.replace(classes[800:], "lung", "chest")}
    evaluation = pc.evaluate(model, pc.Cohort.from_arrays(slices[800:], outcomes=respelt))
    assert evaluation.outcomes["organ=heart"] == scores["organ=heart"]
    assert evaluation.other_classes == {"organ": (classes[800:] == "lung").sum()}
    totals = (
        model.explain(cohort[800])
        .group_by("outcome", maintain_order=True)
        .agg(pl.col("contribution").sum())["contribution"]
    )
    assert_close(
        softmax(totals[:3].to_numpy()),
        predictions["organ=heart", "organ=kidney", "organ=lung"].row(0),
        1e-4,
    )
    assert_close(totals[3], predictions["days"][0], 1e-4)


def test_a_horizon_predicts_the_later_label():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 12, 2))
    cohort = pc.Cohort.from_arrays(
        list(x), outcomes={"y": list(np.roll(x[..., 0], 3, axis=1) > 0)}, time_unit="hours"
    )
    model = pc.MultiPar(4, horizon="3h", dynamic_head="rnn").fit(cohort[:400])
    scores = pc.evaluate(model, cohort[400:]).outcomes["y"]
    assert scores["labels"] == 900
    assert scores["auroc"] > 0.97


def test_registered_heads_and_losses(tmp_path):
    pc.register_head(
        "squares",
        pc.Head(
            lambda rng, inputs, outputs, width: {"w": np.zeros((2 * inputs, outputs))},
            lambda w, x: jnp.concatenate([x, x * x], -1) @ w["w"],
        ),
    )
    pc.register_loss("soft", lambda x, m: jnp.sqrt(1 + (x - m) ** 2) - 1)
    truth = pc.simulate.planted(900)
    model = pc.MultiPar(4, static_head="squares", loss="soft").fit(truth.cohort[:500])
    model.save(tmp_path / "m.pcm")
    assert (
        pc.evaluate(pc.load(tmp_path / "m.pcm"), truth.cohort[500:]).outcomes["event"]["auroc"]
        > 0.75
    )
    assert min(truth.recovery(model.components_, model.columns_).values()) > 0.95


def test_a_large_vocabulary_starts_as_a_small_one_would(monkeypatch):
    cohort = pc.simulate.planted(100, 40, 4, noise="poisson").cohort
    expected = pc.MultiPar(4, []).fit(cohort).components_
    monkeypatch.setattr("phenocourse.tensor.multipar.start._LARGEST_DENSE_PROBLEM", 10)
    assert (
        pc.simulate.matched_cosines(expected, pc.MultiPar(4, []).fit(cohort).components_).min()
        > 0.999
    )
