import numpy as np
import pytest
from helpers import changed

import phenocourse as pc
from phenocourse.simulate import tensor
from phenocourse.tensor.ranks import core_consistency


@pytest.mark.parametrize(
    ("rank", "data"), [(3, {"noise": 0.5}), (7, {}), (4, {"kind": "counts", "density": 0.3})]
)
def test_the_planted_rank_is_found_and_saved(rank, data, tmp_path):
    model = pc.Parafac2("auto").fit(tensor(rank=rank, **data).cohort)
    assert (model.rank, model.rank_, model.ranks_.best) == ("auto", rank, rank)
    model.save(tmp_path / "m")
    assert pc.load(tmp_path / "m").ranks_.table().equals(model.ranks_.table())


@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_core_consistency_is_100_on_exact_data_and_drops_past_the_rank():
    exact, noisy = (tensor(60, rank=3, noise=noise).cohort for noise in (0, 0.1))
    assert core_consistency(pc.Parafac2(3).fit(exact), exact) == pytest.approx(100, abs=1e-3)
    assert core_consistency(pc.Parafac2(5).fit(noisy), noisy) < 90


@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_only_the_real_phenotypes_are_stable():
    sim = tensor(160, 60, rank=3, noise=0.3)
    model = pc.Parafac2(4).fit(sim.cohort)
    is_real = np.abs(model.components_.T @ sim.factors[2]).max(1) > 0.99
    scores = model.stability(sim.cohort)["stability"].to_numpy()
    assert is_real.sum() == 3
    assert scores[is_real].min() > 0.95 and scores[~is_real].max() < 0.7


@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_noise_has_no_stable_rank_and_is_said_to_have_none():
    noise = pc.Cohort.from_arrays(np.random.default_rng(0).normal(size=(60, 10, 20)))
    with pytest.warns(pc.ConvergenceWarning, match="differ between halves"):
        pc.Parafac2("auto").fit(noise)


def test_multipar_s_ranks_are_judged_on_people_it_has_not_seen(train, tmp_path):
    search = pc.choose_rank(pc.MultiPar(outcomes=["death"]), train, [1, 6])
    assert search.best == 6
    assert search.table()["validation"][1] > 0.1
    shuffled = changed(train, static_outcomes=np.random.default_rng(0).permutation)
    assert (
        pc.choose_rank(pc.MultiPar(outcomes=["death"]), shuffled, [6]).table()["validation"][0]
        < 0.01
    )
    figure = pc.plot_ranks(search, tmp_path / "ranks.svg")
    assert list(figure.axes[3].lines[0].get_ydata()) == search.table()["validation"].to_list()
    assert "<svg" in (tmp_path / "ranks.svg").read_text()


@pytest.mark.parametrize(
    ("records", "ranks", "message"),
    [
        (6, None, "at least 10 people"),
        (20, [0], "whole numbers"),
        (20, [2, 40], "above the number"),
    ],
)
def test_bad_searches_are_refused(records, ranks, message):
    with pytest.raises(pc.InputError, match=message):
        pc.choose_rank(pc.Parafac2(), tensor(records).cohort, ranks)
