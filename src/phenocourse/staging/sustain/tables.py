"""A fit's results as tables."""

import numpy as np
import polars as pl

from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.markers import Marker
from phenocourse.staging.sustain.posterior import SustainResult
from phenocourse.staging.sustain.preparation import Preparation, has_words

_LEADING = 12


def stages(joint: np.ndarray, measured: np.ndarray) -> pl.DataFrame:
    """The likeliest subtype, then the likeliest stage within it."""
    by_subtype, people = joint.sum(2), np.arange(len(joint))
    subtype = by_subtype.argmax(1)
    within = joint[people, subtype] / by_subtype[people, subtype, None]
    # Rounding must not break a tie, as that of a visit with no marker.
    stage = within.round(10).argmax(1)
    return pl.DataFrame(
        {
            "subtype": subtype + 1,
            "stage": stage,
            "subtype_probability": by_subtype[people, subtype].clip(0, 1),
            "stage_probability": within[people, stage],
            "expected_stage": joint.sum(1) @ np.arange(joint.shape[2]),
            "before_onset": stage == 0,
            "markers_measured": measured,
        }
        | {f"subtype_{c}": own.clip(0, 1) for c, own in enumerate(by_subtype.T, 1)}
    )


def markers(preparation: Preparation) -> pl.DataFrame:
    lines = [
        {
            "marker": name,
            "likelihood": marker.kind,
            "scale": "as given" if marker.standard.knee is None else "log",
            "direction": "rises" if marker.standard.direction > 0 else "falls",
            "thresholds": ", ".join(f"{z:g}" for z in marker.thresholds),
            "maximum": marker.maximum,
            "noise": marker.noise if marker.kind == "zscore" else None,
            "accuracy": float(marker.chances.diagonal().mean()) if marker.scores else None,
            "values": ", ".join(_words(preparation, marker)),
            "left_out": None,
        }
        for name, marker in zip(preparation.names, preparation.markers, strict=True)
    ]
    left_out = [
        dict.fromkeys(lines[0]) | {"marker": n, "left_out": why}
        for n, why in preparation.left_out.items()
    ]
    return pl.DataFrame(
        lines + left_out,
        schema_overrides={
            "maximum": pl.Float64,
            "noise": pl.Float64,
            "accuracy": pl.Float64,
            "left_out": pl.String,
        },
    )


def events(preparation: Preparation, orderings: np.ndarray, draws: Fit) -> pl.DataFrame:
    bounds = np.quantile(np.argsort(draws.orderings) + 1, [0.05, 0.95], axis=0, method="nearest")
    names, lines = preparation.names, []
    for c, ordering in enumerate(orderings):
        for position, event in enumerate(ordering.tolist(), 1):
            rank, b = preparation.events.pairs[event]
            marker = preparation.markers[b]
            lines.append(
                {
                    "subtype": c + 1,
                    "position": position,
                    "event": event,
                    "marker": names[b],
                    "threshold": marker.thresholds[rank],
                    "value": float(_values(marker)[rank]),
                    "earliest": int(bounds[0, c, event]),
                    "latest": int(bounds[1, c, event]),
                }
            )
    return pl.DataFrame(lines)


def fractions(best: np.ndarray, draws: Fit) -> pl.DataFrame:
    lower, upper = np.quantile(draws.fractions, [0.025, 0.975], axis=0)
    return pl.DataFrame(
        {"subtype": np.arange(len(best)) + 1, "fraction": best, "lower": lower, "upper": upper}
    )


def diagnostics(result: SustainResult) -> pl.DataFrame:
    names = [
        "log-likelihood",
        *(f"fraction {c}" for c in range(1, len(result.rhat) - 1)),
        "worst event",
    ]
    return pl.DataFrame(
        {"quantity": names, "rhat": result.rhat, "effective_size": result.effective_size}
    )


def described(
    preparation: Preparation,
    patients: int,
    search: pl.DataFrame | None,
    fractions: pl.DataFrame,
    events: pl.DataFrame,
    diagnostics: pl.DataFrame,
) -> dict[str, pl.DataFrame]:
    words = pl.format(
        "{} {} [{}-{}]",
        "marker",
        pl.col("threshold").cast(str).str.strip_suffix(".0"),
        "earliest",
        "latest",
    )
    leading = events.filter(pl.col("position") <= _LEADING).select(
        "position", words.alias("event"), subtype=pl.format("subtype {}", "subtype")
    )
    found = markers(preparation)
    return {
        "Markers": found.drop(
            {"left_out", *(own.name for own in found if own.is_null().all())}
        ).drop_nulls("likelihood"),
        "Left out": found.select("marker", "left_out").drop_nulls(),
        "Numbers of subtypes, by cross-validation (a lower CVIC is better)": pl.DataFrame()
        if search is None
        else search,
        f"Subtypes of {patients:,} patients at their first visit, with 95% intervals": fractions,
        (
            "The first events, with their thresholds and the 90% interval of each position"
        ): leading.pivot("subtype", index="position"),
        "Mixing of the chains": diagnostics.with_columns(
            pl.col("rhat").map_elements("{:.3f}".format, pl.String)
        ),
    }


def _words(preparation: Preparation, marker: Marker) -> list[str]:
    feature = preparation.schema.features[marker.column]
    return [
        feature.categories[int(v)] if has_words(feature) else f"{v:.4g}" for v in _values(marker)
    ]


def _values(marker: Marker) -> list[float]:
    """Its thresholds in the user's units."""
    return [
        z if marker.kind == "ordinal" else marker.standard.value_at(z) for z in marker.thresholds
    ]
