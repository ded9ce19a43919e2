"""From the settings and their preset to the terms of a fit, refusing what does not go together."""

from dataclasses import fields

from phenocourse.core.losses import BINARY, LOSSES, SQUARED
from phenocourse.errors import InputError, RankError
from phenocourse.tensor.parafac2.settings import PRESETS, Parafac2Settings
from phenocourse.tensor.parafac2.terms import Terms

_FEWEST_SPLINES = 4
_COPA_SPLINES = 7
_SQUARED_ONLY = ("sparsity", "threshold", "robust", "low_rank")


def resolved(settings: Parafac2Settings) -> tuple[Terms, bool]:
    """The terms, and whether the data is prepared rather than fitted as given."""
    given = {name: value for name, value in vars(settings).items() if value is not None}
    chosen, rank = PRESETS.get(settings.preset or "", {}) | given, int(settings.rank)
    name = chosen.get("loss", "squared")
    loss = LOSSES[name]
    if loss is not SQUARED:
        if not loss.positive:
            raise InputError(
                f"Parafac2 takes a loss of your own only if it is positive, and {name!r} is not. "
                "Use robust=True for outliers."
            )
        for option in filter(chosen.get, _SQUARED_ONLY):
            raise InputError(
                f"{option} needs the squared loss, not {name!r}. Set it to 0 or False."
            )
        _imply(chosen, "non_negative_trajectories", f"The {name} loss")
    if chosen.get("non_negative_trajectories"):
        _imply(
            chosen,
            "non_negative",
            "non_negative_trajectories" if loss is SQUARED else f"The {name} loss",
        )
        if chosen.get("low_rank"):
            raise InputError("low_rank does not go with non_negative_trajectories. Set it to 0.")
    if chosen.get("non_negative") and chosen.get("signed"):
        raise InputError("signed=True does not go with non-negative factors. Drop one of them.")
    if chosen.get("prior") and loss is not BINARY:
        raise InputError(f"prior needs loss='binary', not {name!r}. Set it to 0.")
    if chosen.get("splines") == -1:
        chosen["splines"] = max(_COPA_SPLINES, rank + 3)
    if 0 < chosen.get("splines", 0) < (fewest := max(rank, _FEWEST_SPLINES)):
        raise RankError(
            f"splines must be at least {fewest}: cubics need {_FEWEST_SPLINES}, and each "
            "phenotype's trajectory needs one. Raise it, or use smoothness."
        )
    terms = {term.name: chosen[term.name] for term in fields(Terms) if term.name in chosen}
    return Terms(**terms), chosen.get("preparation") == "auto" and loss is SQUARED


def _imply(chosen: dict[str, object], option: str, cause: str) -> None:
    if not chosen.setdefault(option, True):
        raise InputError(f"{cause} needs {option}. Leave it unset.")
