"""The lasso's parameters. Importing them loads no numerical library."""

from dataclasses import KW_ONLY, dataclass

from phenocourse.options import as_texts, option

_CHOSEN = "By default it is cross-validated."


@dataclass(eq=False, repr=False)
class FusedSparseGroupLassoSettings:
    outcomes: list[str] | None = option(
        None, "The score at each horizon, earliest first.", flag="outcome"
    )
    _: KW_ONLY
    marker: str | None = option(
        None, "The feature to predict at --times. With outcomes: their value at baseline."
    )
    times: list[str] | None = option(
        None, "How long after baseline to predict the marker, such as 6mo,1y,2y.", parse=as_texts
    )
    window: list[str] | None = option(
        None,
        "How far a visit may be from its time: one for all, or one each. By default half the "
        "way to the nearest other time, or to baseline.",
        parse=as_texts,
    )
    baseline: float | str | None = option(
        None, "Baseline is this long after the start, with each feature's latest value by then."
    )
    sparsity: float | None = option(None, f"Penalty on each weight. {_CHOSEN}", least=0)
    fusion: float | None = option(
        None, f"Penalty on changes between neighbouring horizons. {_CHOSEN}", least=0
    )
    grouping: float | None = option(
        None, f"Penalty on a feature at all its horizons together. {_CHOSEN}", least=0
    )
    penalty_folds: int = option(5, "Folds of people that choose the penalties.", least=2, below=101)
    halves: int = option(
        100, "Random halves of the people for stability selection; 0 skips it.", least=0
    )
    tolerance: float = option(
        1e-7, "Duality gap, as a share of the objective, at which to stop.", above=0
    )
    max_iterations: int = option(20_000, "Most iterations of the final fit.", least=1)
    random_state: int | None = option(0, "Seed; None draws a new one.", least=0)
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
