"""How strongly each input moves MultiPar's results, computed from the parameters alone."""

from typing import Any

import numpy as np

from phenocourse.core.columns import HighLowColumns
from phenocourse.core.preparation import Preparation
from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.encoding import RIDGE
from phenocourse.tensor.multipar.network import Network, Parameters, Reading, Scales, head_logits

# The standard deviation of max(z, 0) for a standard normal z.
_HALF_NORMAL_STD = 0.58


def compute_input_weights(
    network: Network,
    preparation: Preparation,
    parameters: Parameters,
    scales: Scales,
    frequency: np.ndarray,
    feature_std: np.ndarray,
) -> np.ndarray:
    """Return each feature's and covariate's effect on the logits, at an average record.

    The effect is that of one standard deviation, and every output counts equally. A model with no
    outcome has its phenotypes as outputs. `frequency` and `feature_std` are by feature.
    """
    columns, V = preparation.columns, parameters.V.astype(float)
    owners = columns.indicators.owners[[index for index, _ in columns.labels()]]
    share = frequency[owners]
    if isinstance(columns, HighLowColumns):
        is_flag = np.arange(len(owners)) >= 2 * len(owners) // 3
        std = np.sqrt(share) * np.where(is_flag, np.sqrt(1 - share), _HALF_NORMAL_STD)
    else:
        std = np.sqrt(share) * (1 if columns.logged else feature_std[owners])
    encoder = std[:, None] * V @ np.linalg.inv(V.T @ V + RIDGE * np.eye(V.shape[1]))
    feature_count, context = len(frequency), preparation.context
    if network.tasks:
        slopes = _differentiate_heads(network, preparation, parameters, scales)
        effects = np.vstack([encoder @ slopes[: V.shape[1]], slopes[V.shape[1] :]])
        owners = np.r_[owners, feature_count + context.owners]
    else:
        effects = encoder / scales.activity_spread
    squares = np.zeros((feature_count + len(preparation.schema.covariates), effects.shape[1]))
    np.add.at(squares, owners, effects**2)
    sizes = np.sqrt(squares)
    return (sizes / np.maximum(sizes.sum(0), 1e-300)).mean(1)


def _differentiate_heads(
    network: Network, preparation: Preparation, parameters: Parameters, scales: Scales
) -> np.ndarray:
    """Return the slope of each output in each phenotype's activity, then in each covariate column.

    They are central differences over one standard deviation. A covariate's slope is per step.
    """
    context, rank = preparation.context, len(scales.activity_mean)
    steps = np.r_[scales.activity_spread, context.estimate_std()]
    offsets = np.vstack([np.diag(steps), -np.diag(steps)]).astype(np.float32)
    activity = offsets[:, None, :rank]
    unused: Any = dict.fromkeys(Inputs._fields)
    inputs = Inputs(**unused)._replace(
        covariates=offsets[:, rank:],
        clock=np.zeros((len(offsets), 1, len(context.clock_mean)), np.float32),
    )
    reading = Reading(scales.summary_mean + activity, scales.activity_mean + activity)
    logits = head_logits(network, parameters.heads, scales, reading, inputs)
    outputs = np.hstack([np.asarray(task).mean(0).reshape(len(offsets), -1) for task in logits])
    above, below = np.split(outputs, 2)
    return (above - below) / np.r_[scales.activity_spread, np.ones(len(context.owners))][:, None]
