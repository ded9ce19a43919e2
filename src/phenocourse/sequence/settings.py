"""The sequence models' parameters. Importing them loads no numerical library."""

from dataclasses import KW_ONLY, dataclass

from phenocourse.options import option
from phenocourse.running.settings import checkpoint_option, device_option

MOST_STATES, MOST_LATENT = 40, 64


@dataclass(eq=False, repr=False, kw_only=True)
class SequenceSettings:
    outcomes: list[str] | None = option(
        None, "Outcomes to predict from the state: by default all of the cohort's.", flag="outcome"
    )
    clock: str = option(
        "auto",
        "'discrete': a row is a step. 'continuous': gaps count. 'auto': continuous if they differ.",
        choices=("auto", "discrete", "continuous"),
    )
    scale: str = option(
        "auto",
        "'auto': logs of skewed markers, and no wild values. 'log': of all that are never "
        "negative. 'none': as given.",
        choices=("auto", "log", "none"),
    )
    random_state: int | None = option(0, "Seed; None draws a new one.", least=0)
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
    checkpoint: str | None = checkpoint_option()


@dataclass(eq=False, repr=False, kw_only=True)
class ExactSettings(SequenceSettings):
    tolerance: float = option(
        1e-5, "Gain in log-likelihood, for each row, at which to stop.", least=0
    )
    max_iterations: int = option(1000, "Most iterations.", least=1)


@dataclass(eq=False, repr=False)
class HiddenMarkovSettings(ExactSettings):
    states: int | str = option(
        "auto", "Number of states, or 'auto'.", least=1, below=MOST_STATES + 1, choices=("auto",)
    )
    _: KW_ONLY
    transitions: list[str] | None = option(
        None, "'free' (the default), 'forward', 'next', 'neighbours', or pairs such as 1-2."
    )
    observed: str | None = option(None, "The feature that records the state, if one does.")
    misclassified: list[str] | None = option(
        None, "How the state may be misrecorded: 'neighbours', 'free', or pairs such as 2-1."
    )
    exact_first: bool = option(False, "A record's first state is never misrecorded.")
    censored: list[str] | None = option(
        None, "Codes that stand for several states, such as 99=1|2|3."
    )
    death: int | str | None = option(
        None, "Exactly timed death: a recorded state, or the cohort's event, such as status=2."
    )
    counts: list[str] | None = option(None, "Features that are counts.", flag="count")
    personalized: bool = option(False, "Turn on masking, offsets and responses.")
    masking: bool | None = option(None, "Treatments shift their own row's features, by state.")
    offsets: bool | None = option(None, "Each record has its own level of each feature.")
    responses: bool | None = option(None, "Each record has its own response to each treatment.")
    ridge: float | None = option(
        None, "On the effects on transitions: by default 4, or 0.001 with observed states.", above=0
    )
    intervals: bool = option(True, "Work out intervals for rates, in continuous time.")
    starts: int = option(5, "Starting points to try.", least=1, below=1001)


@dataclass(eq=False, repr=False)
class LinearStateSpaceSettings(ExactSettings):
    latent: int | str | None = option(
        None,
        "Size of the state, or 'auto': by default one more than the features, up to 8.",
        least=1,
        below=MOST_LATENT + 1,
        choices=("auto",),
    )
    _: KW_ONLY
    prior: float = option(2.0, "Weight, in visits, of a prior that each latent persists.", above=0)


@dataclass(eq=False, repr=False)
class DeepMarkovSettings(SequenceSettings):
    latent: int | None = option(
        None,
        "Size of the state: by default six more than the features, up to 16.",
        least=1,
        below=257,
    )
    _: KW_ONLY
    transition: str = option(
        "gated", "'linear', 'gated' or 'pkpd'.", choices=("linear", "gated", "pkpd")
    )
    emission: str | None = option(
        None,
        "'linear' or 'nonlinear': by default linear if most features are continuous.",
        choices=("linear", "nonlinear"),
    )
    inference: str | None = option(
        None,
        "'dks' or 'prior-sharing': by default the second if any feature is continuous.",
        choices=("dks", "prior-sharing"),
    )
    width: int | None = option(
        None, "Hidden units of the transition: by default 32 to 128.", least=1, below=2049
    )
    emission_width: int | None = option(
        None, "Hidden units of the emission: by default as many.", least=1, below=2049
    )
    memory: int | None = option(
        None, "Size of the backward network: by default twice the width.", least=1, below=4097
    )
    counts: list[str] | None = option(None, "Features that are counts.", flag="count")
    ridge: float = option(10.0, "Weight of the l2 penalty on the model's hidden layers.", least=0)
    learning_rate: float = option(5e-3, "Adam's step size.", above=0)
    batch_rows: int = option(512, "Rows in a batch.", least=1, below=1_000_001)
    annealing: int = option(
        200, "Updates over which the weight of the KL term rises to 1.", least=0
    )
    validation: float = option(
        0.15, "Share of the people held out, for early stopping.", least=0, below=1
    )
    max_epochs: int = option(
        100, "Most epochs. One is at least 50 updates, and at most 200.", least=1
    )
    patience: int = option(6, "Epochs with no gain after which to stop.", least=1)
    samples: int = option(200, "Paths behind a record's log-likelihood.", least=2, below=100_001)
    device: str = device_option()
