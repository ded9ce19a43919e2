"""MultiPar's parameters. Importing them loads no numerical library, so `--help` stays quick."""

from dataclasses import KW_ONLY, dataclass

from phenocourse.options import option
from phenocourse.running.settings import checkpoint_option, device_option


@dataclass(eq=False, repr=False)
class MultiParSettings:
    rank: int | str = option(
        10, "Number of phenotypes, or 'auto'.", least=1, below=501, choices=("auto",)
    )
    outcomes: list[str] | None = option(
        None,
        "Outcomes to predict: by default all of the cohort's.",
        flag="outcome",
    )
    _: KW_ONLY
    solver: str = option(
        "encoder",
        "'encoder', or 'alternating' for the published algorithm.",
        choices=("encoder", "alternating"),
    )
    loss: str = option(
        "squared", "'squared', 'poisson', 'binary', 'rayleigh', or a registered loss."
    )
    preparation: str = option(
        "auto",
        "'auto': under the squared loss, normal scores (or logs of counts). 'none': data as given.",
        choices=("auto", "none"),
    )
    static_head: str = option("mlp", "'mlp', 'linear', or a registered head.")
    dynamic_head: str = option(
        "gru", "'gru', 'lstm', 'rnn', 'mlp', 'linear', or a registered head."
    )
    head_width: int = option(16, "Hidden units of a head.", least=1, below=4097)
    horizon: float | str = option(0.0, "Predict dynamic outcomes this far ahead, such as 6h.")
    task_weights: str | dict[str, float] = option(
        "sdw",
        "'sdw', 'dwa', 'fixed' (all 1), or weights by outcome and 'reconstruction'.",
        choices=("sdw", "dwa", "fixed"),
    )
    window: int = option(5, "Epochs that SDW averages over.", least=1)
    temperature: float | None = option(None, "Of SDW (1/sqrt(tasks)) or DWA (2).", above=0)
    reconstruction: float = option(0.05, "Weight of the reconstruction beside an outcome.", above=0)
    sparsity: float = option(0.05, "Weight of the l1 penalty on phenotypes.", least=0)
    parafac2: float = option(0.1, "Weight of the PARAFAC2 condition.", least=0)
    anchor: float = option(0.25, "How firmly phenotypes are held to their start.", least=0)
    smoothness: float = option(
        0.0, "How firmly a row's activity is held to that of the rows before it.", least=0
    )
    robust: bool = option(False, "Give gross errors little weight.")
    ridge: float = option(10.0, "Weight of the l2 penalty on heads.", least=0)
    dropout: float = option(0.05, "Share of input columns hidden in each step.", least=0, below=1)
    learning_rate: float = option(0.01, "Adam's step size.", above=0)
    batch_size: int | None = option(
        None, "Records in a step: by default up to 128, by the cohort's size and width.", least=1
    )
    max_epochs: int = option(200, "Most passes over the data.", least=1)
    patience: int = option(5, "Epochs with no gain before stopping.", least=1)
    validation: float = option(
        0.15, "Share of people held out to decide when to stop.", least=0, below=0.9
    )
    refit: bool = option(
        True, "After stopping early, train on all the people for that many epochs."
    )
    random_state: int | None = option(0, "Seed; None draws a new one.", least=0)
    device: str = device_option()
    checkpoint: str | None = checkpoint_option()
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
