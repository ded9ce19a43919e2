import itertools
import json
import warnings

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import phenocourse as pc
from phenocourse.core.mixing import mixing
from phenocourse.evaluation.bootstrap import Sums
from phenocourse.evaluation.correlation import rank_correlation
from phenocourse.staging.sustain import kernels
from phenocourse.staging.sustain.chain import Chain
from phenocourse.staging.sustain.likelihood import Events, Likelihood

GIVEN = {"thresholds": [1, 2, 3], "maxima": 5}
QUICK = {"starts": 4, "effective_size": 20}
pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")


def cohort_of(values, **options):
    return pc.Cohort.from_arrays(list(np.array(values, float)[:, None]), **options)


def by_stage(events, evidence, ordering):
    """The definition, a marker at a time: stages by people."""
    stages, total = np.arange(len(events) + 1), 0
    for b, given_ in enumerate(evidence):
        at = [list(ordering).index(e) + 1 for e in np.flatnonzero(events.markers == b)]
        if given_.ndim == 1:
            means = np.interp(
                stages + 0.5, [0, *at, len(stages)], [0, *events.thresholds[b], events.maxima[b]]
            )
            total = total + np.nan_to_num(stats.norm.logpdf(given_, means[:, None]))
        else:
            total = total + np.nan_to_num(given_.T[np.searchsorted(at, stages, "right")])
    return total


def by_person(events, evidence, ordering):
    return logsumexp(by_stage(events, evidence, ordering), 0) - np.log(len(events) + 1)


def problem(kinds, sizes, people, seed):
    rng = np.random.default_rng(seed)
    events = Events(
        [[1, 2, 3][:n] for n in sizes], [4 if kind == "z" else np.nan for kind in kinds]
    )
    stage = rng.random(people)
    evidence = [
        rng.normal(4 * stage ** rng.uniform(0.5, 2))
        if kind == "z"
        else -np.abs(rng.normal(n * stage, 0.7)[:, None] - np.arange(n + 1))
        for kind, n in zip(kinds, sizes, strict=True)
    ]
    for own in evidence:
        own[rng.random(people) < 0.1] = np.nan
    return events, evidence


def all_orderings(events):
    return np.unique(
        [events.in_order_of(np.array(keys)) for keys in itertools.permutations(range(len(events)))],
        axis=0,
    )


@pytest.fixture(scope="module")
def reference(real_data):
    folder = real_data.parent / "reference" / "sustain"
    return pl.read_csv(folder / "data.csv"), json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def visits():
    return pc.simulate.staged(400, 6, random_state=1, visits=3)


@pytest.fixture(scope="module")
def fitted(visits):
    return pc.Sustain(2, **GIVEN).fit(visits.cohort[:250])


@pytest.fixture(scope="module")
def raw():
    """Z-scores hidden behind a log, a sign and two covariates. The first 300 are controls."""
    rng, found = np.random.default_rng(0), pc.simulate.staged(300, 4, [1])
    z = np.r_[rng.normal(size=(300, 4)), np.vstack(found.cohort.to_arrays())]
    age, is_male = rng.uniform(30, 80, 600) + 10 * (np.arange(600) >= 300), rng.random(600) < 0.5
    table = pl.DataFrame(
        {
            "id": [f"P{n}" for n in range(600)],
            "group": ["healthy"] * 300 + ["ill"] * 300,
            "age": age,
            "sex": np.where(is_male, "m", "f"),
            "skewed": np.exp(3 + 0.6 * z[:, 0]),
            "falls": 100 - 5 * z[:, 1],
            "ages": 20 + 0.3 * age + 2 * z[:, 2],
            "by_sex": 50 + 8 * is_male + 3 * z[:, 3],
            "idle": rng.normal(10, 1, 600),
        }
    )
    return table, pc.read(table, id="id", groups=["group"], covariates=["age", "sex"]), z


def test_the_worked_example():
    cohort = cohort_of([[0.5, 0], [2, 1]])
    model = pc.Sustain(1, thresholds=[[1, 2], [1]], maxima=[3, 2]).fit(cohort)
    model.orderings_ = np.array([[0, 1, 2]])
    assert model.log_likelihood(cohort).sum() == pytest.approx(-4.924257884, abs=1e-9)


@pytest.mark.parametrize("variant", ["zscore", "missing", "event_based", "ordinal"])
def test_the_likelihood_equals_the_reference(reference, variant):
    table, expected = reference
    x, orderings = table[:, :8].to_numpy().copy(), np.array(expected["true_orderings"])
    options = {
        "event_based": {"likelihood": "event", "maxima": 3},
        "ordinal": {"likelihood": "ordinal", "accuracy": 0.7},
    }.get(variant, GIVEN)
    if variant == "missing":
        x[np.add.outer(np.arange(500), np.arange(8)) % 7 == 0] = np.nan
    cohort = cohort_of(np.floor(x).clip(0, 3) if variant == "ordinal" else x)
    model = pc.Sustain(1, **options, **QUICK).fit(cohort)
    model.orderings_ = orderings[orderings < len(model.orderings_[0])].reshape(2, -1)
    model.fractions_ = expected["true_fractions"]
    own = expected["variants_at_truth"].get(
        variant, {"pysustain": expected["log_likelihood_at_truth"]}
    )
    wanted = own.get("with_missing_cells_marginalised", own["pysustain"])
    assert model.log_likelihood(cohort).sum() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("subtypes", [1, 2])
def test_the_search_reaches_the_reference_optimum(reference, subtypes):
    table, expected = reference
    cohort, best = cohort_of(table[:, :8]), expected["best_known"][str(subtypes)]
    model = pc.Sustain(subtypes, **GIVEN).fit(cohort)
    assert model.log_likelihood(cohort).sum() > best["log_likelihood"] - 0.01
    assert model.orderings_.tolist() == best["orderings"]
    assert model.result_.converged
    assert model.diagnostics()["effective_size"][:-1].min() >= 400
    if subtypes == 2:
        found = model.predict(cohort)
        assert (found["subtype"] == table["true_subtype"] + 1).mean() > 0.87
        assert (found["stage"] - table["true_stage"]).abs().mean() < 1.7


@given(
    st.lists(st.tuples(st.sampled_from("zs"), st.integers(1, 3)), min_size=2, max_size=4),
    st.integers(0, 99),
)
def test_the_likelihood_and_every_move_s_gain_follow_the_definition(markers, seed):
    events, evidence = problem(*zip(*markers, strict=True), 12, seed)
    rng, size, likelihood = (
        np.random.default_rng(seed),
        len(events),
        Likelihood.of(events, evidence),
    )
    ordering, stage = events.in_order_of(rng.random(size)), rng.integers(size + 1, size=12)
    places = events.places(ordering[None])
    assert_close(likelihood.by_ordering(places)[0], by_person(events, evidence, ordering), 1e-9)
    moments = likelihood.moments((np.eye(size + 1)[stage].T @ likelihood.design)[None])
    gains = np.full((size, size), np.nan)
    kernels.move_events(
        ordering.copy(), places[0], events.links, events.levels, moments[0], gains.copy(), gains
    )
    for event, to in itertools.product(range(size), repeat=2):
        moved = np.insert(ordering[ordering != event], to, event)
        is_valid = (events.in_order_of(np.argsort(moved)) == moved).all() and ordering[to] != event
        assert np.isfinite(gains[event, to]) == is_valid
        if is_valid:
            change = by_stage(events, evidence, moved) - by_stage(events, evidence, ordering)
            assert gains[event, to] == pytest.approx(change[stage, np.arange(12)].sum(), abs=1e-8)


@pytest.mark.parametrize("kinds", ["zzz", "sss", "zss"])
def test_the_sampler_matches_the_enumerated_posterior(kinds):
    events, evidence = problem(kinds, [2, 2, 2], 15, 0)
    orderings = all_orderings(events)
    logs = np.array([by_person(events, evidence, own).sum() for own in orderings])
    draws = Chain(orderings[:1], np.ones(1), np.random.default_rng(0)).run(
        Likelihood.of(events, evidence), 15_000
    )
    shares = (draws.orderings == orderings).all(2).mean(0)
    assert len(orderings) == 90
    assert np.abs(shares - np.exp(logs - logsumexp(logs))).sum() / 2 < 0.035


@pytest.mark.parametrize(("kinds", "is_crowded"), [("zz", False), ("ss", False), ("zz", True)])
def test_the_sampler_matches_an_enumerated_mixture(kinds, is_crowded, monkeypatch):
    if is_crowded:
        # The moves for large cohorts must then do all the work.
        monkeypatch.setattr("phenocourse.staging.sustain.chain.CROWDED", 1)
        monkeypatch.setattr(kernels, "move_events", lambda *_: None)
    events, evidence = problem(kinds, [2, 2], 25, 3)
    orderings, grid = all_orderings(events), (np.arange(200) + 0.5) / 200
    each = np.exp([by_person(events, evidence, own) for own in orderings])
    exact = (each[:, None, None] * grid[:, None] + each[:, None] * (1 - grid[:, None])).prod(-1)
    exact /= exact.sum()
    draws = Chain(orderings[:2], np.full(2, 0.5), np.random.default_rng(0)).run(
        Likelihood.of(events, evidence), 15_000
    )
    first, second = (draws.orderings[:, :, None] == orderings).all(3).argmax(2).T
    shares = np.bincount(6 * first + second, minlength=36).reshape(6, 6) / len(first)
    assert np.abs((shares + shares.T) / 2 - exact.sum(2)).sum() / 2 < 0.03
    assert np.abs(draws.fractions[:, 0] - 0.5).mean() == pytest.approx(
        exact.sum((0, 1)) @ np.abs(grid - 0.5), abs=0.01
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_the_enumerated_maximum(seed):
    events, evidence = problem("zzz", [2, 2, 2], 40, seed)
    cohort = cohort_of(np.transpose(evidence))
    best = max(by_person(events, evidence, own).sum() for own in all_orderings(events))
    model = pc.Sustain(1, thresholds=[1, 2], maxima=4, **QUICK).fit(cohort)
    assert model.log_likelihood(cohort).sum() == pytest.approx(best)


def test_mixing_against_closed_forms():
    from scipy.signal import lfilter

    rng = np.random.default_rng(0)
    sticky = lfilter([1], [1, -0.8], rng.normal(size=(4, 20_000)))
    apart = rng.normal(size=(4, 20_000)) + np.array([0, 0, 0.5, 0.5])[:, None]
    rhat, size = mixing(np.dstack([sticky, apart, np.ones_like(apart)]))
    assert size[0] == pytest.approx(80_000 * 0.2 / 1.8, rel=0.1)
    assert_close(rhat, [1, np.sqrt(1 + 0.0625 * 8 / 7), 1], 3e-3)
    assert size[1] < 100


def test_a_replicate_s_rank_correlation_is_scipy_s():
    rng = np.random.default_rng(0)
    x, y, counts = rng.integers(5, size=30), rng.integers(9, size=30), rng.integers(3, size=(15, 1))
    person = np.arange(30) // 2
    found = rank_correlation(x, y, Sums(person, 15))(counts * 1.0)["correlation"]
    assert_close(
        found, stats.spearmanr(x.repeat(counts[person, 0]), y.repeat(counts[person, 0]))[0]
    )


@pytest.mark.parametrize("fractions", [[1], [0.6, 0.4], [0.4, 0.3, 0.3]])
def test_planted_numbers_of_subtypes_are_recovered(fractions):
    model = pc.Sustain(starts=8).fit(pc.simulate.staged(400, 7, fractions, 3).cohort)
    assert model.subtypes_ == len(fractions)
    assert model.search_["chosen"].to_list() == [False] * (len(fractions) - 1) + [True, False]


def test_noisy_markers_are_not_taken_for_subtypes():
    noise, rng = np.array([1, 1, 1.5, 2, 1, 2.5]), np.random.default_rng(0)
    cohort = changed(
        pc.simulate.staged(400, 6, [1]).cohort,
        features=lambda x: x + rng.normal(0, np.sqrt(noise**2 - 1), x.shape),
    )
    model = pc.Sustain(**GIVEN, **QUICK, noise="fitted").fit(cohort)
    assert model.subtypes_ == 1
    assert_close(model.markers()["noise"], noise, 0.08)
    events, x = model.preparation_.events, np.vstack(cohort.to_arrays()).astype(float)
    scaled = Events(np.array(events.thresholds) / events.spreads[:, None], 5 / events.spreads)
    expected = (
        by_person(scaled, list((x / events.spreads).T), model.orderings_[0])
        - np.log(events.spreads).sum()
    )
    assert_close(model.log_likelihood(cohort), expected)
    assert pc.evaluate(model, cohort).lines("staging")[0]["residual_spread"] == pytest.approx(
        1, abs=0.03
    )


def test_scores_that_are_off_by_one_are_not_taken_for_subtypes():
    rng = np.random.default_rng(1)
    order = np.concatenate([rng.permutation(5) for _ in range(3)])
    levels = np.array([np.bincount(order[:k], minlength=5) for k in rng.integers(16, size=400)])
    scores = (levels + rng.choice([-1, 0, 1], levels.shape, p=[0.15, 0.7, 0.15])).clip(0, 3)
    model = pc.Sustain(likelihood="ordinal", max_subtypes=2, **QUICK).fit(cohort_of(scores))
    assert model.subtypes_ == 1
    assert model.markers()["accuracy"].mean() == pytest.approx(0.775, abs=0.05)


def test_words_and_coin_flips_as_markers(raw):
    table, _, z = raw
    table = table.select("id", "group").with_columns(
        scan=np.where(z[:, 0] > 1.5, "Abnormal", "Normal"),
        sign=np.where(z[:, 1] > 1.5, "present", "absent"),
        grade=np.where(z[:, 2] > 1.5, "high", "low"),
        coin=np.arange(600) % 2,
    )
    cohort = pc.read(table, id="id", groups=["group"], features=["scan", "sign", "grade", "coin"])
    found = pc.Sustain(1, controls="group=healthy", **QUICK).fit(cohort)
    assert found.markers()["values"].to_list() == ["Abnormal", "present", "high", None]
    with pytest.raises(pc.InputError, match="which is worse"):
        pc.Sustain(1).fit(cohort)
    model = pc.Sustain(1, directions={"grade": -1}, **QUICK).fit(cohort)
    assert model.markers()["values"].to_list() == ["Abnormal", "present", "high", "1"]
    assert pc.evaluate(model, cohort).lines("stage_associations")[0]["variable"] == "group=ill"
    unmarked = pc.read(table, id="id", features=cohort.features)
    assert "count as patients" in repr(pc.evaluate(found, unmarked))


def test_probabilities_are_the_mean_over_draws_and_agree_with_each_other(fitted, visits):
    cohort, events, draws = visits.cohort[300:306], fitted.preparation_.events, fitted.draws_
    evidence = list(np.array([rows[0] for rows in cohort.to_arrays()], float).T)
    logs = np.array(
        [[by_stage(events, evidence, own) for own in both] for both in draws.orderings[::5]]
    )
    logs += np.log(draws.fractions[::5])[..., None, None]
    expected = np.exp(logs - logsumexp(logs, (1, 2), keepdims=True)).mean(0).transpose(2, 0, 1)
    joint, found = fitted.probabilities(cohort), fitted.predict(cohort)
    assert_close(joint, expected, 0.02)
    assert_close(found.select("subtype_1", "subtype_2"), joint.sum(2))
    assert_close(
        found["subtype_probability"] * found["stage_probability"],
        joint[np.arange(6), found["subtype"] - 1, found["stage"]],
    )
    assert found.drop("id").equals(
        fitted.predict_over_time(cohort).filter(time=0).drop("id", "time")
    )
    shares = fitted.positional_variance()
    assert_close([shares.sum(1), shares.sum(2)], 1)
    assert fitted.fractions_[0] >= fitted.fractions_[1]


def test_a_wild_or_empty_visit_gives_finite_probabilities(fitted):
    cohort = cohort_of(
        [[50, 0, 0, 0, 0, 0], [1e30, -1e30, 0, 0, 0, 0], [np.nan] * 6],
        features=fitted.preparation_.names,
    )
    joint = fitted.probabilities(cohort, allow_shift=True)
    assert_close(joint.sum((1, 2)), 1)
    assert np.isfinite(fitted.log_likelihood(cohort, allow_shift=True)).all()
    assert fitted.predict(cohort, allow_shift=True)["stage"][0] < 12
    assert_close(joint[2], fitted.draws_.fractions.mean(0)[:, None] / np.full(19, 19), 1e-3)
    assert fitted.summary(cohort)["records with no marker, which get the prior"] == 1


def test_later_visits_and_second_records_do_not_reach_the_fit(fitted, visits):
    firsts = visits.cohort[:250].until(0)
    again = changed(
        visits.cohort[250:300],
        persons=lambda _: np.array(firsts.ids[:50], object),
        times=lambda t: t + 9,
    )
    model = pc.Sustain(2, **GIVEN).fit(pc.Cohort.concat([again, firsts]))
    np.testing.assert_array_equal(model.draws_.orderings, fitted.draws_.orderings)


def test_repeat_visits_are_counted(fitted, visits):
    cohort = visits.cohort[250:]
    evaluation, found = pc.evaluate(fitted, cohort), fitted.predict_over_time(cohort)
    stage, subtype = (found[name].to_numpy().reshape(-1, 3) for name in ("stage", "subtype"))
    is_typed = (stage[:, 1:] > 0) & (stage[:, :-1] > 0)
    (line,), (fit,) = evaluation.lines("repeat_visits"), evaluation.lines("staging")
    assert_close(
        [line["advances"], line["falls"]],
        [(np.diff(stage) > 0).mean(), (np.diff(stage) < 0).mean()],
    )
    assert_close(line["subtype_holds"], (np.diff(subtype) == 0)[is_typed].mean())
    assert line["advances_lower"] > line["falls_upper"]
    assert line["subtype_holds_lower"] > line["by_chance"]
    single = pc.Sustain(1, **GIVEN).fit(visits.cohort[:250])
    gains = fitted.log_likelihood(cohort) - single.log_likelihood(cohort)
    assert fit["gain"] == pytest.approx(gains.mean(), abs=1e-3)
    assert fit["residual_spread"] == pytest.approx(1, abs=0.07)
    noisy = changed(cohort, features=lambda x: x + np.random.default_rng(0).normal(0, 1.2, x.shape))
    assert "too sure" in repr(pc.evaluate(fitted, noisy))


def test_raw_values_become_the_z_scores_behind_them(raw):
    _, cohort, z = raw
    typo = changed(cohort, features=lambda x: x * np.where(np.arange(600) == 3, 100, 1)[:, None])
    model = pc.Sustain(1, controls="Group=Healthy", **QUICK).fit(typo)
    markers = model.markers()
    assert markers["scale"].to_list() == ["log", *["as given"] * 3, None]
    assert markers["direction"].to_list() == ["rises", "falls", "rises", "rises", None]
    assert set(markers["thresholds"][:4]) == {"1, 2, 3"}
    assert (model.patients_, model.controls_) == (300, 300)
    assert np.abs(model.z_scores(cohort)[:, 2:].to_numpy() - z).mean(0).max() < 0.15
    assert model.events().filter(marker="falls", threshold=2)["value"][0] == pytest.approx(
        90, abs=1
    )


def test_a_mixture_is_fitted_for_events():
    rng = np.random.default_rng(0)
    is_abnormal = rng.integers(5, size=(800, 1)) > np.array([2, 0, 3, 1])
    cohort = cohort_of(
        np.where(is_abnormal, rng.normal(4, 1.5, (800, 4)), rng.normal(size=(800, 4)))
    )
    model = pc.Sustain(1, likelihood="event", **QUICK).fit(cohort)
    assert model.orderings_.tolist() == [[1, 3, 0, 2]]
    assert_close([(m.maximum, m.spread) for m in model.preparation_.markers], [(4, 1.5)] * 4, 0.12)
    assert model.predict(cohort_of([[-9] * 4, [9] * 4]))["stage"].to_list() == [0, 4]


def test_controls_by_id_stay_out_of_files_pages_and_scores(raw, tmp_path):
    _, cohort, _ = raw
    model = pc.Sustain(1, controls=cohort.ids[:300], **QUICK).fit(cohort)
    model.save(tmp_path / "m.pcm")
    evaluation = pc.cross_validate(model, cohort, 2)
    pc.report(model, cohort, tmp_path / "r.html", evaluation=evaluation)
    assert evaluation.lines("staging")[0]["people"] == 300
    assert not any(b"P299" in (tmp_path / name).read_bytes() for name in ("m.pcm", "r.html"))
    with pytest.raises(pc.InputError, match="keeps no ids"):
        pc.hold_out(pc.load(tmp_path / "m.pcm"), cohort)


def test_the_stage_follows_liver_disease(real_data):
    cohort = pc.read(
        real_data / "cohorts/hcv.csv", id="column 1", groups=["Category"], covariates=["Age", "Sex"]
    )
    model = pc.Sustain(
        1, controls=["Category=0=Blood Donor", "Category=0s=suspect Blood Donor"]
    ).fit(cohort)
    whole, *levels = pc.evaluate(model, cohort).lines("stage_associations")
    stage, category = model.predict(cohort)["stage"][540:], cohort.groups["Category"][540:]
    assert whole["people"] == 75
    assert_close(whole["value"], stats.spearmanr(stage, category.rank())[0])
    assert whole["value_lower"] > 0
    assert [line["people"] for line in levels] == [24, 21, 30]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"subtypes": 5}, "can't support 5"),
        ({"thresholds": [2, 1]}, "must rise"),
        ({"thresholds": "one"}, "must be numbers"),
        ({"thresholds": {"marker 9": [1]}}, "no feature"),
        ({"thresholds": [[1], [2]]}, "2 entries for 4"),
        ({"thresholds": [1, 2], "maxima": 1.5}, "from its last threshold"),
        ({"directions": 2}, "1 or -1"),
        ({"likelihood": "ordinal"}, "different values"),
        ({"controls": ["nobody"]}, "no record's id"),
        ({"controls": [1, 2, 3]}, "3 controls"),
        ({"controls": "sex=f"}, "no group"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(pc.InputError, match=words):
        pc.Sustain(**options).fit(pc.simulate.staged(40, 4).cohort)


def test_values_that_are_no_z_scores_are_refused(raw):
    with pytest.raises(pc.InputError, match="no z-score"):
        pc.Sustain(**GIVEN).fit(raw[1])
    with pytest.raises(pc.InputError, match="look like raw"):
        pc.Sustain().fit(cohort_of(np.exp(raw[2] / 3)))
    with pytest.raises(pc.InputError, match="against healthy people"):
        pc.Sustain().fit(cohort_of(stats.zscore(raw[2])))


def test_chains_that_are_too_short_say_so(visits):
    with pytest.warns(pc.ConvergenceWarning, match="had not mixed"):
        pc.Sustain(2, max_iterations=20, starts=2).fit(visits.cohort)


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.integers(1, 40),
    st.sampled_from(["zscore", "event", "ordinal"]),
    st.booleans(),
)
def test_any_small_cohort_gives_probabilities_or_an_input_error(
    seed, people, likelihood, has_controls
):
    rng = np.random.default_rng(seed)
    x = rng.choice([0, 1, 2, 3, 50, np.nan], (people, 3), p=rng.dirichlet(np.ones(6)))
    cohort = cohort_of(np.r_[x, x[: people // 2], rng.integers(2, size=(12 * has_controls, 3))])
    controls = cohort.ids[-12:] if has_controls else None
    model = pc.Sustain(
        seed % 2 + 1, likelihood=likelihood, controls=controls, starts=2, max_iterations=20
    )
    try:
        with warnings.catch_warnings(action="ignore", category=pc.ConvergenceWarning):
            model.fit(cohort)
    except pc.InputError:
        return
    assert_close(model.probabilities(cohort).sum((1, 2)), 1)
    assert np.isfinite(model.log_likelihood(cohort)).all()


def test_the_commands(run, raw, tmp_path):
    raw[0].rename({"falls": "<b>$falls$"}).write_csv("raw.csv")
    printed = run(
        "fit sustain raw.csv --id id --group group --covariate age,sex --controls group=healthy "
        "--subtypes 2 --thresholds 'skewed=1,2; ages=2' --starts 3 --effective-size 20 --out "
        "m.pcm --report r.html"
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "Log-likelihood of a patient" in printed.out
    assert "Subtypes and stages" in page
    assert "&lt;b&gt;$falls$" in page
    assert "<b>$falls" not in page
    assert pc.load("m.pcm").markers()["thresholds"].to_list()[:3] == ["1, 2", "1, 2, 3", "2"]
    raw[0].rename({"falls": "<b>$falls$"}).drop("group")[599].write_csv("one.csv")
    assert run("predict m.pcm one.csv").out.startswith("id,subtype,stage,")
    assert "marker,threshold" in run("describe m.pcm --table events").out
    run("report m.pcm raw.csv --patient P400 --out p.html")
    assert "Each visit, with its z-scores" in (tmp_path / "p.html").read_text("utf-8")
