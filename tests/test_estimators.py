"""The contract that every estimator keeps. Add each new one to `CASES`."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close, numbers
from safetensors.numpy import load_file
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

import phenocourse as pc
from phenocourse.loading import ESTIMATORS

# The name of a fixture that holds a fitted model, and what it says of each record.
CASES = {
    "model": lambda m, c: np.c_[numbers(m.predict(c)), m.transform(c)],
    "alternating": lambda m, c: np.c_[numbers(m.predict(c)), m.transform(c)],
    "parafac2": lambda m, c: m.transform(c),
    "hidden_markov": lambda m, c: np.c_[numbers(m.predict(c)), m.log_likelihood(c)],
    "deep": lambda m, c: np.c_[numbers(m.predict(c)), m.log_likelihood(c)],
    "linear": lambda m, c: np.c_[numbers(m.predict(c)), m.log_likelihood(c)],
    "sustain": lambda m, c: np.c_[numbers(m.predict(c)), m.log_likelihood(c)],
    "pseudotime": lambda m, c: numbers(m.predict(c)),
    "lasso": lambda m, c: numbers(m.predict(c)),
}


@pytest.fixture(params=CASES)
def case(request):
    return request.getfixturevalue(request.param), CASES[request.param]


def refitted(model, cohort, **params):
    with warnings.catch_warnings(action="ignore", category=pc.ConvergenceWarning):
        return clone(model).set_params(**params).fit(cohort)


def test_every_estimator_has_a_case(request):
    assert {type(request.getfixturevalue(name)).__name__ for name in CASES} == set(ESTIMATORS)


def test_a_clone_has_the_parameters_and_not_the_fit(case, unseen, tmp_path):
    model, results = case
    copy = clone(model)
    check_is_fitted(model)
    assert copy.get_params() == model.get_params()
    assert not [name for name in vars(copy) if name.endswith("_")]
    for use in (lambda: results(copy, unseen), lambda: copy.save(tmp_path / "m")):
        with pytest.raises(pc.InputError, match="not fitted"):
            use()
    with pytest.raises(pc.InputError, match="no option"):
        copy.set_params(no_such=1)


def test_the_seed_fixes_the_fit_whatever_the_order_of_records(case, train, unseen):
    model, results = case
    # Parafac2 adds up its rows where they lie, so their order shows in the rounding,
    # which can move the sweep at which a record stops.
    tolerance = 1e-2 * isinstance(model, pc.Parafac2)
    assert_close(results(refitted(model, train[::-1]), unseen), results(model, unseen), tolerance)
    other = results(refitted(model, train, random_state=5), unseen)
    # The others reach the same optimum from any seed.
    is_random = isinstance(model, pc.MultiPar | pc.Parafac2 | pc.Sustain)
    assert not (is_random and np.allclose(other, results(model, unseen)))


def test_a_saved_model_gives_the_same_results(case, unseen, tmp_path):
    model, results = case
    model.save(tmp_path / "m.pcm")
    loaded = pc.load(tmp_path / "m.pcm")
    assert loaded.get_params() == model.get_params()
    assert {n for n in vars(loaded) if n.endswith("_")} == {
        n for n in vars(model) if n.endswith("_")
    }
    np.testing.assert_array_equal(results(loaded, unseen), results(model, unseen))


def test_order_batch_mates_and_shards_change_nothing(case, unseen):
    model, results = case
    expected = results(model, unseen)
    in_shards = replace(unseen, shards=unseen[:100].shards + unseen[100:].shards)
    # Parafac2's sweeps magnify the rounding of single precision.
    tolerance = 1e-2 if isinstance(model, pc.Parafac2) else 1e-5
    assert_close(results(model, unseen[::-1]), expected[::-1], tolerance)
    assert_close(results(model, unseen[7]), expected[[7]], tolerance)
    assert_close(results(model, in_shards), expected, tolerance)


def test_a_model_file_holds_no_patient_data(case, train, tmp_path):
    (shard,) = train.shards
    ids = np.array([f"patient-{id}" for id in shard.ids], object)
    named = replace(train, shards=(replace(shard, ids=ids, persons=ids),))
    refitted(case[0], named).save(tmp_path / "m.pcm")
    arrays = load_file(tmp_path / "m.pcm")
    manifest = json.dumps(json.loads(arrays.pop("manifest").tobytes()))
    stored = np.concatenate([array.ravel() for array in arrays.values()])
    assert "patient-" not in manifest
    assert str(tmp_path) not in manifest
    assert not any({len(train), len(shard.times)} & set(array.shape) for array in arrays.values())
    assert not np.isin([np.nanmin(shard.features, 0), np.nanmax(shard.features, 0)], stored).any()
