"""Pseudotime's parameters. Importing them loads no numerical library."""

from dataclasses import KW_ONLY, dataclass

from phenocourse.options import as_texts, option


@dataclass(eq=False, repr=False)
class PseudotimeSettings:
    root: list[str] | None = option(
        None,
        "Where the path starts: a record's id, or a group such as 'hours=0'. Repeat it for more.",
        parse=as_texts,
    )
    _: KW_ONLY
    method: str = option(
        "principal",
        "'principal': a consensus of smoothed trees. 'monocle': the spanning tree of the samples.",
        choices=("principal", "monocle"),
    )
    ends: int | None = option(
        None, "Most end states: 1 allows no fork. By default the data decides.", least=1, below=21
    )
    dimensions: int | None = option(
        None, "Principal components: by default 3 to 10, and 2 for Monocle.", least=1, below=51
    )
    log: bool | None = option(None, "Take log(1 + x): by default of skewed amounts.")
    standardise: bool | None = option(
        None, "Give features equal weight: by default the data decides their weights."
    )
    follow_root: bool = option(
        True, "Discount the variation within the root, and favour what sets the root apart."
    )
    refits: int = option(
        20, "Refits to resampled people, for stability; 0 for none.", least=0, below=1001
    )
    test_features: bool = option(True, "Test which features change along the path.")
    false_discovery_rate: float = option(
        0.05, "Among the features that are said to change.", above=0, below=1
    )
    random_state: int | None = option(
        0, "Seed of the refits; None draws a new one. The order depends on no seed.", least=0
    )
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
