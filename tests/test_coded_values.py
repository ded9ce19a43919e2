"""Missing-value codes, compound values, and states that share a row."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import cells, counted, seeds

import phenocourse as pc
from phenocourse.cohort.missing_codes import infer_codes

LAYOUTS = pytest.mark.parametrize("layout", ["long", "wide"])
SIZE = 300


def reshape(table, layout):
    return table if layout == "wide" else table.unpivot(index=["id", "t"], variable_name="name")


def read(table, layout, **options):
    roles = {"feature": "name", "value": "value"} if layout == "long" else {}
    return pc.read(reshape(table, layout), id="id", time="t", **roles, **options)


def make_table(**columns):
    size = len(next(iter(columns.values())))
    return pl.DataFrame({"id": range(size), "t": 0, **columns})


def make_model(cohort):
    return SimpleNamespace(reading_=cohort.reading, schema_=cohort.schema)


def simulate(name, rng, size=SIZE):
    """Return values with no missing-value code, of which many could be mistaken for one."""
    normal = rng.normal(size=size)
    return {
        "mmse": np.minimum(26 + 3 * normal, 30).round(),
        "full mmse": np.maximum(30 - rng.exponential(6, size), 0).round(),
        "gds": np.minimum(rng.exponential(3, size), 15).round(),
        "flag": 1.0 * (normal > 0),
        "likert": rng.integers(1, 5, size) * 1.0,
        "troponin": np.exp(normal - 3).round(3),
        "age": (65 + 9 * normal).clip(18, 95).round(),
        "top-coded age": (80 + 12 * normal).clip(18, 99).round(),
        "bmi": (26 + 4 * normal).round(1),
        "spo2": (96 + 2 * normal).clip(80, 99).round(),
        "sedation": rng.choice(
            np.arange(-5, 5), size, p=np.r_[4, 4, 1, 1, 2, 5, 1, 1, 0.5, 0.5] / 20
        ),
        "be": (4 * normal).round(),
        "z": normal.round(2),
        "gain": (3 + 1.5 * normal).clip(-1).round(),
        "trend": rng.integers(-1, 2, size) * 1.0,
        "contrast": np.sign(normal),
        "angle": 5.0 * rng.integers(-1, 9, size),
        "alt": np.exp(3.3 + normal).round(),
        "capped ferritin": np.exp(5.5 + normal).clip(0, 999).round(),
        "admissions": rng.geometric(0.4, size) - 1.0,
    }[name].astype(float)


CODED = [
    ("mmse", [-4, -1]),
    ("mmse", [99]),
    ("full mmse", [-1]),
    ("gds", [-4, -1]),
    ("gds", [-9, 97, 98, 99]),
    ("flag", [-4, -1]),
    ("flag", [9]),
    ("likert", [-9, 99]),
    ("troponin", [-1]),
    ("age", [-99, 999]),
    ("bmi", [99.9]),
    ("spo2", [-1, 9999]),
    ("sedation", [-99]),
    ("be", [-999, 999]),
    ("z", [-99]),
]


@LAYOUTS
@pytest.mark.parametrize(("name", "codes"), CODED)
def test_evident_codes_are_not_measured(layout, name, codes):
    values = simulate(name, np.random.default_rng(0))
    coded = np.r_[values, np.repeat(codes, 15)]
    cohort = read(make_table(x=coded), layout)
    assert cohort.to_long()["value"].to_list() == values.tolist()
    assert counted(cohort, "missing-value codes") == 15 * len(codes)
    (variable,) = cohort.schema.features
    assert variable.missing_codes == tuple(codes)
    assert (variable.kind == "binary") == (name == "flag")


@pytest.mark.parametrize("seed", seeds(8))
def test_real_values_are_never_taken_for_codes(seed):
    rng = np.random.default_rng(seed)
    names = ["top-coded age", "gain", "trend", "contrast", "angle", "alt", "capped ferritin"]
    for name in dict.fromkeys([*names, "admissions", *(name for name, _ in CODED)]):
        for size in (30, 100, 1000):
            distinct, counts = np.unique(simulate(name, rng, size), return_counts=True)
            assert infer_codes("x", distinct, counts) == [], (name, size)


def test_codes_in_covariates_outcomes_and_single_precision(tmp_path):
    rng = np.random.default_rng(0)
    age, died, bmi = (simulate(name, rng) for name in ("age", "flag", "bmi"))
    is_coded = np.arange(SIZE) < 10
    table = make_table(
        bmi=np.where(is_coded, 99.9, bmi).astype(np.float32),
        age=np.where(is_coded, 999, age),
        died=np.where(is_coded, -9, died),
    )
    options = {"id": "id", "time": "t", "covariates": ["age"], "outcomes": ["died"]}
    long = {"feature": "name", "value": "bmi"}
    for roles in ({"features": ["bmi"]}, long, long | {"records": table}):
        source = table.with_columns(name=pl.lit("bmi"))
        converted = pc.convert(source, tmp_path / "cohort.pcc", **options, **roles)
        for cohort in (pc.read(source, **options, **roles), converted):
            assert cohort.covariates["age"].to_list() == [None] * 10 + age[10:].tolist()
            assert cohort.outcomes["died"].to_list() == [None] * 10 + died[10:].tolist()
            assert cohort.schema.static_outcomes[0].kind == "binary"
            assert len(cohort.to_long()) == SIZE - 10


@LAYOUTS
def test_codes_can_be_declared_or_kept(layout):
    table = make_table(x=[*range(20, 45), -4, -4, -4], y=[*range(27), -4])

    def get_lowest(**options):
        long = read(table, layout, **options).to_long()
        return [long.filter(feature=name)["value"].min() for name in "xy"]

    assert get_lowest() == [20, -4]
    assert get_lowest(missing_codes="none") == get_lowest(missing_codes=False) == [-4, -4]
    assert get_lowest(missing_codes=-4) == [20, 0]
    assert get_lowest(missing_codes={"Y": [-4, 0], "x": []}) == [-4, 1]
    assert get_lowest(missing_codes=["x=20"]) == [21, -4]
    categories = read(table, layout, categorical=["y"], missing_codes=["y=-4"]).schema.features[1]
    assert len(categories.categories) == 27
    for entry, message in [("x=low", "must list numbers"), ("z=1", "'z', which has no role")]:
        with pytest.raises(pc.InputError, match=message):
            read(table, layout, missing_codes=entry)


@LAYOUTS
def test_new_data_is_read_with_the_codes_of_the_training_data(layout, tmp_path):
    rng = np.random.default_rng(0)
    train = make_table(x=np.r_[simulate("mmse", rng), [-4] * 9], y=simulate("be", rng, SIZE + 9))
    pc.Parafac2(1).fit(read(train, layout)).save(tmp_path / "model.pcm")
    model = pc.load(tmp_path / "model.pcm")
    new = make_table(x=np.r_[-4, [3.0] * 50], y=np.r_[[-4] * 9, 20 + np.arange(42.0) % 7])
    assert read(new, layout).schema.features[1].missing_codes == (-4,)
    for table in (new, new[:1]):
        assert cells(pc.read(reshape(table, layout), like=model)[0]) == [("0", 0, "y", -4)]
    alone, expected = read(new[:1], layout), pc.read(reshape(new[:1], layout), like=model)
    np.testing.assert_array_equal(model.transform(alone), model.transform(expected))


def test_inspect_names_inferred_and_doubtful_codes():
    rng = np.random.default_rng(0)
    table = make_table(
        coded=np.r_[simulate("mmse", rng), [-4] * 9],
        doubtful=np.r_[simulate("gds", rng), [-1] * 9],
        once=np.r_[simulate("mmse", rng, SIZE + 8), 99],
        **{name: simulate(name, rng, SIZE + 9) for name in ("sedation", "spo2", "contrast")},
    )
    messages = pc.inspect(table, id="id", time="t").suspicious
    assert [" ".join(message.split()[:3]) for message in messages] == [
        "coded: -4 taken",
        "doubtful: -1 may",
        "once: 99 may",
    ]


def test_only_documented_codes_are_inferred_in_real_cohorts(real_data):
    for path in sorted((real_data / "cohorts").glob("*.csv")):
        for column in pl.read_csv(path, null_values="NA", infer_schema_length=None):
            if column.dtype.is_numeric():
                values = column.drop_nulls().cast(float).to_numpy()
                assert not infer_codes(column.name, *np.unique(values, return_counts=True))
    outcomes = pl.read_csv(real_data / "physionet2012/Outcomes-a.txt")
    cohort = pc.read(outcomes, id="RecordID", features=["SAPS-I", "Length_of_stay", "Survival"])
    assert cohort.to_long()["value"].min() == 0


@LAYOUTS
def test_blood_pressure_becomes_two_numbers(layout, tmp_path):
    pressures = ["128/82", "140 / 90 mmHg", "110/70 (83)", "90/palp", "not done", None, "120"]
    table = make_table(BP=pressures, hr=["70"] * 7)
    expected = [("0", 128, 82), ("1", 140, 90), ("2", 110, 70), ("3", 90, None)]
    expected += [(id, None, None) for id in "456"]
    for features in (["BP"], "all"):
        cohort = read(table, layout, features=features)
        assert cohort.to_wide()["id", "BP systolic", "BP diastolic"].rows() == expected
        assert (counted(cohort, "128/82"), counted(cohort, "single numbers")) == (4, 1)
    for index, row in enumerate(expected):
        alone = pc.read(reshape(table[index], layout), like=make_model(cohort))
        assert cells(alone) == cells(cohort[index]), row
    converted = pc.convert(reshape(table, layout), tmp_path / "c.pcc", like=make_model(cohort))
    assert cells(converted) == cells(cohort)
    assert read(table, layout, categorical=["BP"]).schema.features[0].categories
    with pytest.raises(pc.InputError, match=r"row 2: 'high' is"):
        read(make_table(BP=["128/82", "high", "130/85"]), layout, features=["BP"])


def test_a_compound_covariate_becomes_two():
    table = make_table(x=[1.5, 2.5], bp=["128/82", "140/90"])
    cohort = pc.read(table, id="id", features=["x"], covariates=["bp"])
    assert cohort.covariates.rows() == [("0", 128, 82), ("1", 140, 90)]
    assert pc.read(table[1], like=make_model(cohort)).covariates.rows() == [("1", 140, 90)]


@LAYOUTS
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["E4V5M6", "e1 vT m4"], {"x eye": [4, 1], "x verbal": [5, None], "x motor": [6, 4]}),
        (["1:160", "<1:40", "80"], {"x": [160, 40, 80]}),
        (["20/40", "20/200"], {"x part 1": [20, 20], "x part 2": [40, 200]}),
        (["3/4", "3/3"], {"x": ["3/4", "3/3"]}),
        (["0-2", "3-5"], {"x": ["0-2", "3-5"]}),
        (["1:160", "negative"], {"x": ["1:160", "negative"]}),
    ],
)
def test_other_compound_values(layout, values, expected):
    cohort = read(make_table(x=values), layout, features=["x"])
    assert cohort.to_wide().drop("id", "time").to_dict(as_series=False) == expected


@LAYOUTS
def test_many_ranges_are_not_silently_categories(layout):
    table = make_table(x=[f"{low}-{low + 3}" for low in range(40)])
    with pytest.raises(pc.InputError, match="40 different values that hold several numbers"):
        read(table, layout, features=["x"])
    assert len(read(table, layout, features=["x"], categorical=["x"]).schema.features) == 1


@LAYOUTS
def test_a_binary_feature_keeps_its_later_value(layout):
    table = pl.DataFrame({"id": [1, 1, 2, 2], "t": [0.2, 0.7, 1, 1], "x": [1, 0, 1, 0]})
    assert read(table, layout, step=1).to_long()["value"].to_list() == [0, 1]
    continuous = read(table.with_columns(x=pl.Series([1, 0, 5, 3])), layout, step=1)
    alone = pc.read(reshape(table[:2], layout), like=make_model(continuous))
    assert cells(alone) == cells(continuous[0]) == [("1", 1, "x", 0.5)]


@LAYOUTS
def test_recorded_states_are_never_averaged(layout):
    rows = [(id, t, 1 + (t > id) + (t > id + 3)) for id in range(12) for t in range(0, 12, 3)]
    table = pl.DataFrame(rows, ["id", "t", "state"], orient="row")
    tied = pl.DataFrame([*rows, (11, 9, 3)], table.columns, orient="row")
    estimator = pc.HiddenMarkov(observed="state", transitions="forward", intervals=False)
    with pytest.raises(pc.InputError, match="would average"):
        estimator.fit(read(tied, layout)[1:])
    assert read(tied, layout, categorical=["state"]).to_wide()["state"][-1] == "3"
    model = estimator.fit(read(pl.concat([table, table]), layout))
    assert pc.read(reshape(tied, layout), like=model).to_wide()["state"][-1] == 3
    with pytest.raises(pc.InputError, match="would average"):
        model.log_likelihood(read(tied, layout))


def test_a_censored_state_is_no_missing_code():
    rows = [(id, t, 1 + (t > id % 3)) for id in range(30) for t in range(4)]
    table = pl.DataFrame([*rows, *((id, 4, 99) for id in range(5))], ["id", "t", "x"], orient="row")
    assert read(table.rename({"x": "state"}), "wide").to_long()["value"].max() == 99
    with pytest.raises(pc.InputError, match="set to 'x=none'"):
        pc.HiddenMarkov(observed="x", censored=["99=1|2"]).fit(read(table, "wide"))


@pytest.mark.parametrize(
    ("name", "values", "counts", "expected"),
    [
        ("score", [0, 1, 2, 3, 9], [8, 7, 7, 7, 400], []),
        ("grade", [-1, 1, 2, 3], [50, 40, 40, 30], []),
        ("relapses", [0, 1, 2, 3, 4, 9], [90, 50, 20, 8, 3, 3], []),
        ("gleason", [6, 7, 9], [90, 80, 30], []),
        ("day1pao2", [-1, *range(50, 90)], [900] + [9] * 40, [-1]),
        ("cigs_per_day", [-1, *range(5, 40)], [9] * 36, [-1]),
        ("antibody", [-4, *range(5, 40)], [9] * 36, [-4]),
        ("prostate", [*range(20, 60), 999], [9] * 41, [999]),
    ],
)
def test_codes_are_told_from_levels_and_tails(name, values, counts, expected):
    assert infer_codes(name, np.array(values, float), np.array(counts)) == expected
