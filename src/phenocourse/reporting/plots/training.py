"""Figures of how a fit went."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from phenocourse.core.ascent import AscentResult
from phenocourse.core.training import FitResult
from phenocourse.errors import InputError
from phenocourse.evaluation.scoring import check_model
from phenocourse.reporting.plots.style import BLUE, GREY, framed, legend, line_style


def training_losses(model: Any, ax: Axes | None = None) -> Axes:
    check_model(model)
    model.require_fit()
    if isinstance(model.result_, FitResult):
        scale = "For each row" if hasattr(model, "elbo") else "Relative loss"
        return _by_task(framed(ax, "Training loss", "Epoch", scale), model, "losses")
    if isinstance(model.result_, AscentResult):
        ax, values = (
            framed(ax, "Training", "Iteration", "Log-likelihood, less the last"),
            model.result_.objectives,
        )
        ax.plot(np.arange(1, len(values) + 1), values - values[-1], ".-", color=BLUE)
        return ax
    ax, losses = (
        framed(ax, "Training loss", "Sweep of the last stage", "Loss"),
        model.result_.losses,
    )
    ax.plot(np.arange(1, len(losses) + 1), losses, ".-", color=BLUE)
    return ax


def task_weights(model: Any, ax: Axes | None = None) -> Axes:
    _result(model)
    return _by_task(framed(ax, "Task weights", "Epoch", "Weight"), model, "weights")


def stopping_score(model: Any, ax: Axes | None = None) -> Axes:
    result = _result(model)
    ax = framed(ax, "Stopping score", "Epoch", "Lower is better")
    ax.plot(np.arange(1, result.epochs + 1), result.scores, color=BLUE)
    ax.axvline(result.best_epoch, color=GREY, linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return ax


def _result(model: Any) -> FitResult:
    if not isinstance(result := getattr(model, "result_", None), FitResult):
        raise InputError("This figure needs a fitted model that was trained in epochs.")
    return result


def _by_task(ax: Axes, model: Any, name: str) -> Axes:
    result = _result(model)
    epochs, columns = np.arange(1, result.epochs + 1), getattr(result, name).T
    legend(
        ax,
        [ax.plot(epochs, own, **line_style(n))[0] for n, own in enumerate(columns)],
        result.tasks,
    )
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return ax
