"""A cohort made ready for either solver: batches, a starting model, and the losses' scales."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from phenocourse.core.preparation import Preparation
from phenocourse.errors import InputError
from phenocourse.running.devices import on_device
from phenocourse.running.parts import Parts
from phenocourse.tensor.multipar.batches import Batch
from phenocourse.tensor.multipar.dealing import Dealt, Side
from phenocourse.tensor.multipar.network import Network, Parameters, Scales
from phenocourse.tensor.multipar.objective import Measurement, measure
from phenocourse.tensor.multipar.settings import MultiParSettings

TRAINING, VALIDATION = BOTH = 0, 1
_ROWS_A_SAMPLE = 8
_SCALING_RECORDS = 2000
# Of S and each mean over time. Smaller inputs meet a stronger ridge, so the latest rows count most.
_DAMPING = np.array([[2], [1], [1], [1.4], [1.4]], np.float32)


def sampled_rows(batch: Batch, phase: float) -> np.ndarray:
    """Evenly spaced rows. Neighbours are alike, so a few estimate the reconstruction well."""
    length = batch.held.present.shape[1]
    count = max(length // _ROWS_A_SAMPLE, min(length, 4))
    return ((np.arange(count) + phase) * length / count).astype(np.int32).clip(0, length - 1)


def fresh_heads(
    network: Network,
    preparation: Preparation,
    settings: MultiParSettings,
    rng: np.random.Generator,
) -> tuple[Any, ...]:
    heads, context = [], preparation.context
    for part, task in zip(network.tasks, preparation.tasks, strict=True):
        inputs = len(context.owners)
        inputs += (
            int(settings.rank) + len(context.clock_mean)
            if task.dynamic
            else int(settings.rank) * network.summaries
        )
        heads.append(part.head.start(rng, inputs, task.head_outputs, settings.head_width))
    return tuple(heads)


def measured(side: Side, parameters: Parameters, scales: Scales, index: int) -> Measurement:
    batch = side.batches[index]
    with on_device(side.common.device):
        return measure(
            side.common.network,
            parameters,
            scales,
            batch.inputs,
            side.frozen.get(index),
            sampled_rows(batch, 0.5),
        )


@dataclass
class Problem:
    """The driver's view of the batches. A list of `sides` has TRAINING, VALIDATION or both."""

    network: Network
    preparation: Preparation
    dealt: Dealt
    is_frozen: bool = False
    scales: Scales = field(init=False)
    unit_losses: np.ndarray = field(init=False)
    unit_deviation: float = field(init=False)

    def __post_init__(self) -> None:
        pairs = zip(self.preparation.tasks, self.dealt.targets, strict=True)
        baselines = [task.baseline(targets) for task, targets in pairs]
        self.intercepts = tuple(logits.astype(np.float32) for logits, _ in baselines)
        self.unit_losses = np.array([np.nan, *(loss for _, loss in baselines)])

    def parts(self, sides: Sequence[int]) -> Parts[list[Side]]:
        first, *others = (self.dealt.sides[side] for side in sides)
        return first.lazy(_listed, *others)

    def at_hand(self) -> list[Side]:
        """Both sides, where there is one part and it is in this process."""
        return next(self.parts(BOTH).results(lambda sides: sides))

    def batches_in(self, sides: Sequence[int], part: int | None = None) -> int:
        chosen = slice(None) if part is None else slice(part, part + 1)
        return sum(len(plan.batches) for side in sides for plan in self.dealt.plans[side][chosen])

    def records_in(self, sides: Sequence[int]) -> int:
        return int(self.dealt.counts[list(sides), 0].sum())

    def null_losses(self, sides: Sequence[int]) -> np.ndarray:
        """What these batches cost a constant prediction, and the starting V's reconstruction."""
        return np.maximum(self.dealt.counts[list(sides), 1:].sum(0), 1) * self.unit_losses

    def ridges(self, ridge: float, sides: Sequence[int]) -> np.ndarray:
        """For each head, on the scale of its task's loss."""
        shares = np.array([task.ridge_share for task in self.preparation.tasks])
        return ridge * shares / self.null_losses(sides)[1:]

    def sampled[Result](
        self,
        every: int,
        job: Callable[[Side, int, bool], Result],
        gather: Callable[[Iterator[Result]], list[Result]] = list,
    ) -> Iterator[Result]:
        """`job(side, index, is_training)` of one batch in `every`. A part `gather`s its own."""
        for side in BOTH:
            chosen = [
                n
                for n, plan in enumerate(self.dealt.plans[side])
                if (plan.numbers % every == 0).any()
            ]
            for results in (
                self.dealt.sides[side]
                .take(chosen)
                .results(partial(_sampled, every, job, gather, side == TRAINING))
            ):
                yield from results

    def rescale(self, parameters: Parameters) -> np.ndarray:
        """Standardise what the heads read under this V, and return the Φ that fits it."""
        # Any scales serve for this pass; having the right shapes saves a second compile.
        ones = np.ones((self.network.summaries, len(parameters.shape)), np.float32)
        self.scales = Scales(ones, ones, ones[0], ones[0], self.intercepts)
        every = max(self.records_in(BOTH) // _SCALING_RECORDS, 1)
        *seen, misfits = zip(
            *self.sampled(every, partial(_seen, parameters, self.scales)), strict=True
        )
        summaries, activity, grams = map(np.concatenate, seen)
        grams, misfit = grams.astype(float), sum(misfits)
        if not (np.isfinite(misfit) and np.isfinite(grams).all()):
            raise InputError(
                "The loss is not finite on this data. Rescale very large values, or choose "
                "another loss."
            )
        (summary_mean, summary_spread), (activity_mean, activity_spread) = map(
            _standard, (summaries, activity)
        )
        self.scales = self.scales._replace(
            summary_mean=summary_mean,
            summary_spread=summary_spread * _DAMPING[: len(summary_spread)],
            activity_mean=activity_mean,
            activity_spread=activity_spread,
        )
        self.unit_losses[0] = max(abs(misfit) / max(len(activity), 1), 1e-20)
        strengths = np.sqrt(np.einsum("krr->kr", grams))
        pairs = strengths[:, :, None] * strengths[:, None, :]
        self.unit_deviation = max(float((pairs**2).mean()), 1e-30)
        return ((grams * pairs).sum(0) / np.maximum((pairs**2).sum(0), 1e-30)).astype(np.float32)


def _listed(*sides: Side) -> list[Side]:
    return list(sides)


def _sampled[Result](
    every: int,
    job: Callable[[Side, int, bool], Result],
    gather: Callable[[Iterator[Result]], list[Result]],
    is_training: bool,
    side: Side,
) -> list[Result]:
    return gather(
        job(side, n, is_training) for n in np.flatnonzero(side.numbers % every == 0).tolist()
    )


def _seen(
    parameters: Parameters, scales: Scales, side: Side, index: int, _: bool
) -> tuple[Any, ...]:
    batch, found = side.batches[index], jax.device_get(measured(side, parameters, scales, index))
    return (
        batch.by_record(found.reading.summaries),
        batch.by_row(found.reading.activity),
        batch.by_record(found.gram),
        float(found.losses[0]),
    )


def _standard(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and spread; a phenotype that barely varies is not blown up to the others' size."""
    spread = values.std(0)
    return values.mean(0), spread + 0.02 * spread.mean() + 1e-12
