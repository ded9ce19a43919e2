"""HiddenMarkov against enumeration, closed forms, msm's published fits and simulated truth."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import expm, expm_frechet
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

import phenocourse as pc
from phenocourse.cohort.shard import offsets_of
from phenocourse.core.stacks import exponentials
from phenocourse.sequence.hmm.chain import likeliest, posterior
from phenocourse.sequence.packing import Packed


def enumerated(start, moves, logs):
    """Every path, and its log-probability."""
    paths = np.array(list(product(range(len(start)), repeat=len(logs))))
    with np.errstate(divide="ignore"):
        totals = np.log(start)[paths[:, 0]] + logs[np.arange(len(logs)), paths].sum(1)
        for t, move in enumerate(moves):
            totals += np.log(move)[paths[:, t], paths[:, t + 1]]
    return paths, totals


@given(st.integers(0, 2**31), st.booleans(), st.sampled_from([1, 3]), st.sampled_from([1, 900]))
def test_the_chain_equals_enumeration(seed, forward_only, kinds, sharpness):
    rng = np.random.default_rng(seed)
    offsets = offsets_of(np.r_[rng.integers(0, 5, 4), 3])
    moves = rng.random((kinds, 3, 3)) * (np.triu(np.ones(3)) if forward_only else 1)
    moves /= moves.sum(2, keepdims=True)
    start, logs = rng.dirichlet(np.ones(3)), sharpness * rng.normal(size=(offsets[-1], 3))
    kind, packed = rng.integers(kinds, size=offsets[-1]), Packed(offsets)
    given_ = packed, start, moves, kind[packed.rows[packed.later]]
    found, path = (run(*given_, logs[packed.rows].T.copy()) for run in (posterior, likeliest))
    pairs = np.zeros_like(moves)
    for record, (a, b) in enumerate(pairwise(offsets)):
        if a < b:
            paths, totals = enumerated(start, moves[kind[a + 1 : b]], logs[a:b])
            weights = np.exp(totals - logsumexp(totals))
            assert_close(packed.totals(found.evidence)[record], logsumexp(totals), 1e-9)
            assert_close(
                packed.unpacked(found.states.T)[a:b],
                np.tensordot(weights, np.eye(3)[paths], 1),
                1e-9,
            )
            assert list(packed.unpacked(path)[a:b]) == list(paths[totals.argmax()])
            for t in range(1, b - a):
                np.add.at(pairs[kind[a + t]], (paths[:, t - 1], paths[:, t]), weights)
    assert_close(found.pairs, pairs, 1e-9)


def test_a_state_below_the_smallest_number_comes_back():
    logs = stats.norm.logpdf([[0, 50, 0]], [[0], [50]])
    moves = np.array([[[0.9, 0.1], [0, 1]]])
    found = posterior(Packed(np.array([0, 3])), np.array([1.0, 0]), moves, np.zeros(2, int), logs)
    assert found.evidence.sum() == pytest.approx(-1252.851126, abs=1e-6)


@given(st.integers(0, 2**31))
def test_exponentials_and_their_gradients_equal_scipy_s(seed):
    rng = np.random.default_rng(seed)
    stack, weights = rng.normal(size=(2, 4, 3, 3))
    stack[0] = [[-1, 1, 0], [0, -1, 1], [0, 0, 0]]
    stack *= np.array([7, 1e-3, 0, 2])[:, None, None]
    found, pull_back = exponentials(stack)
    assert_close(found, [expm(own) for own in stack], 1e-9)
    assert_close(
        pull_back(weights),
        [expm_frechet(a.T, w)[1] for a, w in zip(stack, weights, strict=True)],
        1e-9,
    )


def mixed(records=150, seed=0, irregular=False, **more):
    """Two states, and a feature of each kind, with gaps."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, records)
    id = np.repeat(np.arange(records), lengths)
    sick = np.concatenate([np.cumsum(rng.random(n) < 0.3) % 2 for n in lengths])
    table = pl.DataFrame(
        {
            "id": id,
            "time": np.concatenate(
                [np.cumsum(rng.uniform(0.2, 2, n) if irregular else np.ones(n)) for n in lengths]
            ),
            "level": rng.normal(3 * sick, 1),
            "flag": rng.random(len(id)) < 0.2 + 0.6 * sick,
            "falls": rng.poisson(1 + 4 * sick),
            "colour": np.where(
                rng.random(len(id)) < 0.1 + 0.7 * sick,
                "red",
                rng.choice(["blue", "green"], len(id)),
            ),
            "age": rng.normal(60, 9, records)[id],
            "drug": rng.random(len(id)) < 0.5,
        }
    )
    features = ["level", "flag", "falls", "colour"]
    table = table.with_columns(
        pl.when(pl.Series(rng.random(len(id)) > 0.2)).then(name) for name in features
    )
    return pc.read(table, id="id", time="time", features=features, **more)


@pytest.mark.parametrize("irregular", [False, True])
def test_the_published_tables_reproduce_the_likelihood_and_the_filter(irregular):
    cohort = mixed(irregular=irregular, covariates=["age"], treatments=["drug"])
    model = pc.HiddenMarkov(2, counts=["falls"]).fit(cohort)
    profiles, rates = model.profiles(), model.rates()
    means = {name: own["mean"].to_numpy() for (name,), own in profiles.group_by("feature")}
    level = profiles.filter(feature="level")
    spread = ((level["upper"] - level["lower"]) / 2 / stats.norm.ppf(0.95)).to_numpy()
    usual, ratios = np.zeros((2, 2)), np.ones((2, 2, 2))
    usual[rates["from"].cast(int) - 1, rates["to"].cast(int) - 1] = rates[:, 2]
    ratios[[0, 1], [1, 0]] = model.effects()["ratio"].to_numpy().reshape(2, 2)
    start, centre = (
        model._engine.form.start(model._engine.parameters),
        model.preparation_.covariates.centre[0],
    )
    for k in range(12):
        rows, logs, moves = cohort[k].to_wide().to_dicts(), [], []
        for row in rows:
            terms = {
                "level": lambda x: stats.norm.logpdf(x, means["level"], spread),
                "flag": lambda x: stats.bernoulli.logpmf(x, means["flag"]),
                "falls": lambda x: stats.poisson.logpmf(x, means["falls"]),
                "colour": lambda x: np.log(means[f"colour={x}"]),
            }
            logs.append(
                sum(
                    (f(row[name]) for name, f in terms.items() if row[name] is not None),
                    np.zeros(2),
                )
            )
        for row, after in pairwise(rows):
            own = usual * (ratios ** [row["age"] - centre, row["drug"]]).prod(2)
            gap = after["time"] - row["time"]
            moves.append(
                expm((own - np.diag(own.sum(1))) * gap)
                if irregular
                else own / own.sum(1, keepdims=True)
            )
        paths, totals = enumerated(start, moves, np.array(logs))
        assert_close(model.log_likelihood(cohort[k]), logsumexp(totals), 1e-4)
        assert_close(
            model.filter(cohort[k])[-1, "state_2"],
            np.exp(totals - logsumexp(totals)) @ paths[:, -1],
            1e-4,
        )
    assert abs(np.ptp(means["level"]) - 3) < 0.3 and abs(np.ptp(means["falls"]) - 4) < 0.6


def test_forecasts_and_risks_equal_closed_forms():
    cohort = mixed(irregular=True)
    model = pc.HiddenMarkov(2, counts=["falls"]).fit(cohort)
    (a, b), now = (
        model.rates()["rate"],
        model.filter(cohort).group_by("id", maintain_order=True).last()["state_2"].to_numpy(),
    )
    later = a / (a + b) + (now - a / (a + b)) * np.exp(-(a + b) * 1.5)
    found, profiles = model.forecast(cohort, horizons=[0.5, 1.5]).filter(step=2), model.profiles()
    for name in ("level", "flag", "falls", "colour=red"):
        one, two = profiles.filter(feature=name)["mean"]
        assert_close(found.filter(feature=name)["mean"], one + later * (two - one), 1e-6)
    rates = profiles.filter(feature="falls")["mean"].to_numpy()
    below = np.c_[1 - later, later] @ stats.poisson.cdf(np.arange(30), rates[:, None])
    assert_close(found.filter(feature="falls")["upper"], (below < 0.95).sum(1))
    assert_close(model.risk_of(cohort, 2, [1.5])["risk"], 1 - (1 - now) * np.exp(-a * 1.5), 1e-9)
    assert_close(model.sojourn_times()["mean"], [1 / a, 1 / b])


def test_an_empty_visit_changes_nothing_in_continuous_time():
    cohort = mixed(irregular=True)
    model, (shard,) = pc.HiddenMarkov(2).fit(cohort), cohort.shards
    is_empty = (shard.cells_by_row == 0) & (np.diff(shard.record_of_row, prepend=-1) == 0)
    is_empty[shard.offsets[:-1][shard.lengths > 2] + 1] = True
    blanked = changed(cohort, features=lambda x: np.where(is_empty[:, None], np.nan, x))
    assert_close(
        model.log_likelihood(blanked),
        model.log_likelihood(replace(cohort, shards=(shard.keep_rows(~is_empty),))),
        1e-9,
    )


@pytest.fixture(scope="module")
def cav(real_data):
    return lambda **more: pc.read(
        real_data / "cohorts" / "cav.csv",
        id="PTNUM",
        time="years",
        time_unit="years",
        features=["state"],
        **more,
    )


def test_cav_has_the_published_rates(cav):
    model = pc.HiddenMarkov(observed="state", transitions="neighbours", death=4).fit(cav())
    assert -2 * model.log_likelihood(cav()).sum() == pytest.approx(3968.798, abs=1e-3)
    published = [0.1279, 0.0425, 0.2251, 0.3426, 0.0402, 0.1306, 0.3065]
    np.testing.assert_allclose(model.rates()["rate"], published, atol=2e-4)
    np.testing.assert_allclose(model.rates().row(0)[3:], (0.1114, 0.1468), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "covariates", "published"),
    [
        ({"transitions": "neighbours", "death": 4}, ["sex"], 3954.777),
        ({"transitions": ["1-2", "1-4", "2-1", "2-3", "2-4", "3-2", "3-4"]}, None, 3986.087),
        (
            {"transitions": "next", "death": 4, "misclassified": "neighbours", "exact_first": True},
            None,
            3933.738,
        ),
    ],
)
def test_cav_s_variants_have_the_published_likelihoods(cav, options, covariates, published):
    cohort = cav(covariates=covariates)
    model = pc.HiddenMarkov(observed="state", **options).fit(cohort)
    assert -2 * model.log_likelihood(cohort).sum() == pytest.approx(published, abs=5e-3)


def test_death_as_the_cohort_s_event_equals_death_as_a_row(cav):
    rows = cav().to_wide()
    ends = rows.group_by("id").agg(end=pl.max("time"), died=(pl.col("state") == 4).any())
    cohort = pc.read(
        rows.filter(pl.col("state") < 4),
        id="id",
        time="time",
        features=["state"],
        records=ends,
        follow_up="end",
        event="died",
    )
    model = pc.HiddenMarkov(observed="state", transitions="neighbours", death="died").fit(cohort)
    assert -2 * model.log_likelihood(cohort).sum() == pytest.approx(3968.798, abs=1e-3)
    spared = changed(cohort, event_kinds=lambda kinds: 0 * kinds)
    assert model.filter(cohort).equals(model.filter(spared))
    assert len(model.risk_of(cohort, "dead", 1, origin=5)) == (ends["end"] > 5).sum()
    again = pc.HiddenMarkov(**model.get_params()).fit(model.sample(4000, 10)).rates()
    assert model.rates()["rate"].is_between(again["lower"] * 0.9, again["upper"] * 1.1).all()


def test_a_censored_state_is_the_sum_over_those_that_it_stands_for():
    rng = np.random.default_rng(0)
    slices = [rng.choice([1.0, 2, 3, 99], (4, 1)) for _ in range(60)]
    model = pc.HiddenMarkov(observed="s", censored=["99=1|2"]).fit(
        pc.Cohort.from_arrays(slices, ["s"])
    )
    unsure, *each = model.log_likelihood(
        pc.Cohort.from_arrays([np.array([[3.0], [s], [1]]) for s in (99, 1, 2)], ["s"])
    )
    assert model.states_ == ["1", "2", "3"] and unsure == pytest.approx(logsumexp(each))


def test_intervals_count_the_uncertainty_of_hidden_states():
    """Against a Hessian by differences of the likelihood itself."""
    cohort = mixed(irregular=True).with_features(["level"])
    model = pc.HiddenMarkov(2, tolerance=1e-9).fit(cohort)
    chain = model._engine
    visits, own = model.preparation_.encoded(cohort.shards[0]), chain.parameters

    def likelihood(d):
        moved = own._replace(
            edges=own.edges + d[:2, None],
            start=own.start + np.array([d[2], 0]),
            locations=own.locations + d[3:5, None, None],
            log_variances=own.log_variances + d[5:, None],
        )
        return replace(chain, parameters=moved).log_likelihoods(visits).sum()

    steps = 1e-3 * np.eye(7)
    hessian = [
        [
            likelihood(a + b) - likelihood(a - b) - likelihood(b - a) + likelihood(-a - b)
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.linalg.inv(np.array(hessian) / -4e-6).diagonal()[:2])
    rates = model.rates()
    np.testing.assert_allclose(np.log(rates["upper"] / rates["rate"]) / 1.96, errors, rtol=0.02)


@pytest.mark.parametrize("states", [1, 2])
def test_the_personalized_bound_is_under_the_exact_likelihood_and_the_filter_near_it(states):
    cohort = pc.simulate.medicated(80).cohort.until(4).with_features(["tremor"])
    model = pc.HiddenMarkov(states, personalized=True, scale="none").fit(cohort)
    form, own = model._engine.form, model._engine.parameters
    move = model.rates()["probability"].to_numpy().reshape(states, states)
    misses = []
    for k in range(8):
        visits = model.preparation_.encoded(cohort[k].shards[0])
        x, f = visits.features[:, 0], np.c_[np.ones(5), visits.treatments]
        paths, totals = enumerated(form.start(own), [move] * 4, np.zeros((5, states)))
        for n, path in enumerate(paths):
            means = (own.locations[path, :, 0] * f).sum(1)
            covariance = f * form.personal_variances(own)[0] @ f.T + np.diag(
                np.exp(own.log_variances[path, 0])
            )
            totals[n] += stats.multivariate_normal.logpdf(
                x[x == x], means[x == x], covariance[x == x][:, x == x]
            )
        gap = logsumexp(totals) - model._engine.log_likelihoods(visits)[0]
        assert -1e-9 < gap < (1e-9 if states == 1 else 3)
        misses.append(
            model.filter(cohort[k])[-1, 2]
            - np.exp(totals - logsumexp(totals)) @ (paths[:, -1] == 0)
        )
    assert np.abs(misses).max() < 0.05


def test_the_personalized_model_sees_through_medication():
    known, new = pc.simulate.medicated(300), pc.simulate.medicated(200, 1)
    plain, personalized = (
        pc.HiddenMarkov(3, personalized=own).fit(known.cohort) for own in (False, True)
    )
    found = [
        adjusted_rand_score(new.truth, model.paths(new.cohort)["state"])
        for model in (plain, personalized)
    ]
    assert found[0] < 0.5 and found[1] > 0.9
    tremor = personalized.profiles().filter(feature="tremor")
    np.testing.assert_allclose(
        tremor["mean", "effect of dose"], [[10, -0.5], [12, -2], [14, -3]], atol=0.25
    )


def test_held_out_likelihood_finds_the_number_of_states():
    model = pc.HiddenMarkov(counts=["falls"]).fit(mixed(300))
    assert model.states_ == ["1", "2"] and model.search_["states"].to_list() == [1, 2, 3, 4]


def test_a_state_of_one_person_does_not_keep_their_values():
    cohort = mixed().with_features(["level"])
    odd = changed(
        cohort, features=lambda x: np.where(cohort.shards[0].record_of_row[:, None] == 0, 25.0, x)
    )
    assert pc.HiddenMarkov(4).fit(odd).profiles()["mean"].max() < 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": "colour", "transitions": "forward"}, "states with an order"),
        ({"observed": "colour", "transitions": ["red-blue"]}, "rules out"),
        ({"observed": "level"}, "must be 2 to 40"),
        ({"observed": "color"}, "Did you mean 'colour'"),
        ({"states": 2, "transitions": ["1-3"]}, "The states are"),
        ({"states": 2, "death": "died"}, "follow_up and event"),
        ({"states": 2, "masking": True}, "need a treatment"),
        ({"states": 2, "counts": ["level"]}, "whole number"),
        ({"misclassified": "free"}, "need observed"),
    ],
)
def test_bad_settings_name_the_cause(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.HiddenMarkov(**options).fit(mixed())


def test_the_ratio_of_a_rare_flag_is_the_one_that_the_model_uses():
    rng = np.random.default_rng(0)
    carrier = np.arange(3000) < 20
    states = 1.0 + (rng.exponential(np.where(carrier, 1, 3)[:, None]) < np.arange(4))
    cohort = pc.Cohort.from_arrays(list(states[..., None]), ["s"], covariates={"carrier": carrier})
    model = pc.HiddenMarkov(observed="s", transitions="next", clock="continuous").fit(cohort)
    hazards = -np.log1p(-model.risk_of(cohort.until(0), 2, 1)["risk"].to_numpy())
    assert_close(model.effects()["ratio"], hazards[0] / hazards[-1])


def test_recorded_states_are_never_guessed_at(cav, real_data):
    with pytest.raises(pc.InputError, match="would average"):
        pc.HiddenMarkov(observed="state").fit(cav(step="1y"))
    model = pc.HiddenMarkov(observed="state", transitions="neighbours").fit(cav())
    assert "4" not in model.rates()["from"]
    with pytest.raises(pc.InputError, match="'state' has '7'"):
        model.filter(pc.Cohort.from_arrays([np.array([[1.0], [7]])], ["state"]))
    with pytest.raises(pc.InputError, match="Under 3 people have the states '9'"):
        pc.HiddenMarkov(observed="state").fit(
            changed(cav(), features=lambda x: np.r_[[[9]], x[1:]])
        )


def test_a_dead_patient_s_page_says_so_and_a_living_one_s_gives_the_risk(cav):
    model = pc.HiddenMarkov(observed="state", transitions="neighbours", death=4).fit(cav())
    assert "so there is no forecast" in pc.patient_report(model, cav(), 100002).html
    assert "risk-of-death" in pc.patient_report(model, cav(), 100013).tables
    assert "occupancy" not in pc.report(model, cav()[:3], replicates=100).tables
