"""Opening a model file. Only the classes listed here can ever be built from one."""

from typing import Any

import phenocourse
from phenocourse.core.estimator import Estimator
from phenocourse.files.bundle import read_bundle, undamaged
from phenocourse.files.disk import PathLike, existing

# By name, so that opening one kind of model does not import the others' libraries.
ESTIMATORS = (
    "MultiPar",
    "Parafac2",
    "HiddenMarkov",
    "LinearStateSpace",
    "DeepMarkov",
    "Sustain",
    "Pseudotime",
    "FusedSparseGroupLasso",
)


def load(path: PathLike) -> Any:
    """Open any model, or subtypes, that `save` wrote."""
    content = read_bundle(path, "model")
    with undamaged(existing(path), "model"):
        model = Estimator.restored(
            content, lambda name: getattr(phenocourse, name) if name in ESTIMATORS else None
        )
        if "subtypes" not in content:
            return model
        from phenocourse.evaluation.subtypes import Subtypes

        return Subtypes.restored(model, content["subtypes"])
