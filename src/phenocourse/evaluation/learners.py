"""The baselines' learners. Each chooses its own strength on some of the training people."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import sklearn
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

from phenocourse.cohort import splits
from phenocourse.evaluation.cox import Cox

Predictor = Callable[[np.ndarray], np.ndarray]

_RIDGES = 10 ** np.arange(4, -1.5, -0.5)
_LASSO_PATH = np.geomspace(0.7, 0.003, 12)
_MAX_LOSS_RATIO = 1.002
# Validation likelihoods are noisy, so a small lead must not take all the weight.
_TEMPERATURE, _MIN_WEIGHT = 4.0, 0.05
_FOLDS, _AMPLE_EVENTS, _AMPLE_VALUES = 5, 100, 400
_BOOSTING = {
    "learning_rate": 0.05,
    "max_leaf_nodes": 15,
    "max_features": 0.3,
    "max_bins": 63,
    "l2_regularization": 10.0,
}
_MOST_TREES, _PATIENCE = 600, 20
_MAX_BOOSTING_TRIALS = 3
_MOST_BOOSTED, _COLUMN_BLOCKS = 400, 8


@dataclass(frozen=True)
class Examples:
    """`y` is one of so many `classes` or, with none, a number."""

    x: np.ndarray
    y: np.ndarray
    person: np.ndarray
    classes: int
    seed: int

    @cached_property
    def trials(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Lines to fit, and lines to try that on: one fifth, or more of them if data is scarce."""
        strata = self.y.imag if np.iscomplexobj(self.y) else self.y
        person = np.unique(self.person, return_inverse=True)[1]
        fold = splits.folds(person, strata, _FOLDS, np.random.default_rng(self.seed))
        events = len(np.unique(person[strata != 0]))
        # A few extreme values can decide a squared error, so values need more validation.
        is_value = not (self.classes or np.iscomplexobj(self.y))
        ample, limit = (_AMPLE_VALUES, _FOLDS) if is_value else (_AMPLE_EVENTS, 3)
        trials = []
        for k in range(int(np.clip(np.ceil(ample * _FOLDS / max(events, 1)), 1, limit))):
            fit, tried = fold != k, fold == k
            if self.classes:
                tried &= np.isin(self.y, self.y[fit])
            if tried.any() and len(np.unique(strata[fit])) > 1:
                trials.append((fit, tried))
        return trials

    def predictor(self, model: Any) -> Predictor:
        # What is returned must not keep the examples alive.
        classes = self.classes

        def predict(x: np.ndarray) -> np.ndarray:
            if not classes:
                return model.predict(x)[:, None]
            chances = np.zeros((len(x), classes))
            chances[:, model.classes_] = model.predict_proba(x)
            return chances

        return predict

    def loss(self, model: Any, lines: np.ndarray) -> float:
        predicted, y = self.predictor(model)(self.x[lines]), self.y[lines]
        if not self.classes:
            return float(np.square(predicted[:, 0] - y).sum())
        return float(-np.log(predicted[np.arange(len(y)), y].clip(1e-12)).sum())


class Candidate(NamedTuple):
    """A tuned learner. `loss` is its validation negative log-likelihood, up to a constant."""

    loss: float
    fit: Callable[[], Predictor]


def tune_regression(examples: Examples, sparse: bool = False) -> Candidate:
    """Tune a logistic or linear regression, with a ridge or, if `sparse`, a lasso penalty."""
    x, y = examples.x, examples.y
    models = [_build_regression(examples, sparse) for _ in range(len(examples.trials) + 1)]
    penalties = _list_lasso_penalties(examples) if sparse else _RIDGES

    def fit_model(model: Any, penalty: float, lines: np.ndarray | slice) -> Any:
        model.alpha = penalty
        with (
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
        ):
            return model.fit(x[lines], y[lines])

    penalty, loss = _select_penalty(
        penalties,
        lambda penalty: sum(
            examples.loss(fit_model(model, penalty, fit), tried)
            for model, (fit, tried) in zip(models, examples.trials, strict=False)
        ),
    )
    if not examples.classes:
        loss = sum(tried.sum() for _, tried in examples.trials) / 2 * np.log(loss + 1e-300)

    def fit() -> Predictor:
        predict = examples.predictor(fit_model(models[0], penalty, slice(None)))
        return lambda new: predict(new.astype(float))

    return Candidate(loss, fit)


def tune_cox(examples: Examples, kinds: int, horizons: np.ndarray) -> Candidate:
    """Tune a ridge Cox model, which predicts the incidence of `kinds` events at `horizons`."""
    x, y = examples.x, examples.y
    ridge, loss = _select_penalty(
        _RIDGES,
        lambda ridge: sum(
            Cox.fit(x[fit], y[fit], kinds, ridge).loss(x[tried], y[tried])
            for fit, tried in examples.trials
        ),
    )
    return Candidate(
        loss, lambda: partial(Cox.fit(x, y, kinds, ridge).incidence, horizons=horizons)
    )


def tune_boosting(examples: Examples) -> Candidate:
    """Wrap `boosting`, which is never weighed against another learner."""
    return Candidate(0.0, partial(boosting, examples))


def compute_weights(candidates: Sequence[Candidate]) -> np.ndarray:
    """Return weights that sum to 1, in proportion to the tempered validation likelihoods."""
    weights = softmax([-candidate.loss / _TEMPERATURE for candidate in candidates])
    weights[weights < _MIN_WEIGHT] = 0
    return weights / weights.sum()


def boosting(examples: Examples) -> Predictor:
    """Early stopping finds the number of trees, and all the examples then grow that many."""
    columns = _most_related(examples)
    x, y = examples.x[:, columns], examples.y
    learner = HistGradientBoostingClassifier if examples.classes else HistGradientBoostingRegressor
    leaf = int(np.clip(len(y) / 100, 15, 300))
    settings = _BOOSTING | {"min_samples_leaf": leaf, "random_state": examples.seed}
    trees = []
    for fit, tried in examples.trials[:_MAX_BOOSTING_TRIALS]:
        model = learner(
            **settings, max_iter=_MOST_TREES, early_stopping=True, n_iter_no_change=_PATIENCE
        )
        trees.append(
            model.fit(x[fit], y[fit], X_val=x[tried], y_val=y[tried]).validation_score_.argmax()
        )
    model = learner(**settings, max_iter=int(1.1 * np.mean(trees or [0])) + 1, early_stopping=False)
    predict = examples.predictor(model.fit(x, y))
    return lambda new: predict(new[:, columns])


def _build_regression(examples: Examples, sparse: bool) -> Any:
    if examples.classes:
        return LogisticRegression(l1_ratio=float(sparse), max_iter=200, tol=3e-4, warm_start=True)
    return Lasso(tol=1e-3, warm_start=True) if sparse else Ridge(solver="lsqr")


def _list_lasso_penalties(examples: Examples) -> np.ndarray:
    """Return decreasing penalties, from just under the one that sets every weight to zero."""
    targets = _expand_targets(examples)
    largest = np.abs((targets - targets.mean(0)).T @ examples.x).max() + 1e-12
    # `Lasso` penalises the mean loss, and `LogisticRegression` the summed loss.
    return _LASSO_PATH * largest / (1 if examples.classes else len(targets))


def _select_penalty(
    penalties: np.ndarray, compute_loss: Callable[[float], float]
) -> tuple[float, float]:
    """Return the best of the decreasing `penalties` and its loss. It stops once the loss rises."""
    losses: list[float] = []
    for penalty in penalties:
        losses.append(compute_loss(float(penalty)))
        if losses[-1] > min(losses) * _MAX_LOSS_RATIO:
            break
    return float(penalties[np.argmin(losses)]), min(losses)


def _expand_targets(examples: Examples) -> np.ndarray:
    """Return an indicator column for each class, or the values as one column."""
    y = examples.y[:, None]
    return y == np.arange(examples.classes) if examples.classes else y


def _most_related(examples: Examples) -> np.ndarray:
    """Trees take a time in step with the columns. Those with one value or none are no use."""
    x = examples.x
    is_blank = np.isnan(x)
    varies = (np.fmax.reduce(x) > np.fmin.reduce(x)) | (is_blank.any(0) & ~is_blank.all(0))
    for fit, _ in examples.trials:
        varies &= ~is_blank[fit].all(0)
    useful = np.flatnonzero(varies)
    if len(useful) <= _MOST_BOOSTED:
        return useful if len(useful) else np.array([x.shape[1] - 1])
    y = _expand_targets(examples)
    centred = ((y - y.mean(0)) / (y.std(0) + 1e-12)).astype(np.float32)
    # A few columns at a time, as each step copies them.
    filled = (np.nan_to_num(x[:, own]) for own in np.array_split(useful, _COLUMN_BLOCKS))
    strength = np.concatenate(
        [np.abs(centred.T @ own).max(0) / (own.std(0) + 1e-12) for own in filled]
    )
    return np.sort(useful[np.argsort(-strength, kind="stable")[:_MOST_BOOSTED]])
