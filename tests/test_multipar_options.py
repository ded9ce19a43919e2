"""MultiPar's smoothness, robustness and binary loss."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, changed, numbers

import phenocourse as pc


@pytest.fixture(scope="module")
def smooth(train):
    return pc.MultiPar(6, smoothness=2, robust=True).fit(train)


def test_smooth_robust_predictions_are_blind_to_later_rows(smooth, unseen, tmp_path):
    smooth.save(tmp_path / "m")
    whole, early = (
        smooth.predict_over_time(unseen),
        pc.load(tmp_path / "m").predict_over_time(unseen.until(9)),
    )
    assert_close(numbers(early), numbers(whole.filter(whole["time"] <= 9)))
    assert pc.evaluate(smooth, unseen).outcomes["vasopressor"]["auroc"] > 0.9


def test_a_row_with_no_measurement_moves_no_smoothed_row(smooth, unseen):
    (rows,) = unseen[0].to_arrays()
    times, padded = np.arange(len(rows), dtype=float), np.insert(rows, 5, np.nan, axis=0)
    covariates = unseen[0].covariates.drop("id").to_dict(as_series=False)
    plain, longer = (
        smooth.transform(pc.Cohort.from_arrays([x], unseen.features, [t], covariates=covariates))
        for x, t in ((rows, times), (padded, np.insert(times, 5, 4.5)))
    )
    assert_close(longer, plain)


def test_smoothing_is_the_filter_of_the_manual():
    cohort = pc.simulate.planted(60, 12, 2).cohort
    model = pc.MultiPar(2, [], preparation="none", smoothness=3).fit(cohort)
    rows, times = cohort.to_arrays()[0][:4], np.array([0, 1, 1.2, 7.2])

    def activity(x, t):
        return numbers(model.trajectories(pc.Cohort.from_arrays([x], times=[t])))[:, 1:]

    expected = [activity(row[None], [0])[0] for row in rows]
    for i, tie in enumerate([3, 3, 0.5], 1):
        expected[i] = (expected[i] + tie * expected[i - 1]) / (1 + tie)
    assert_close(activity(rows, times), expected, 1e-4)


def test_the_robust_fit_sees_through_gross_errors():
    sim, rng = pc.simulate.planted(400), np.random.default_rng(0)
    cohort = changed(sim.cohort, features=lambda x: x + (rng.random(x.shape) < 0.05) * 40)
    plain, robust = (
        pc.MultiPar(4, preparation="none", robust=r).fit(cohort) for r in (False, True)
    )
    worst = [min(sim.recovery(m.components_, m.columns_).values()) for m in (plain, robust)]
    assert worst[0] < 0.9 < 0.95 < worst[1]
    with pytest.raises(pc.InputError, match="robust needs the squared"):
        pc.MultiPar(4, loss="poisson", robust=True).fit(cohort)


def test_the_binary_loss_gives_probabilities():
    sim = pc.simulate.planted(300, noise="poisson")
    cohort = changed(sim.cohort, features=lambda x: sp.csr_array((x > 0) * 1.0))
    model = pc.MultiPar(4, loss="binary").fit(cohort)
    chances = np.vstack(model.reconstruct(cohort).to_arrays())
    assert min(sim.recovery(model.components_, model.columns_).values()) > 0.9
    assert chances.max() <= 1
    assert chances.mean() == pytest.approx(cohort.shards[0].features.mean(), rel=0.1)
