"""One Gibbs chain over orderings and fractions. The search and the sampler both run it.

With each person's subtype and stage drawn, an ordering's likelihood needs only sums by stage. So
a whole sweep of the events costs less than one evaluation of the likelihood.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phenocourse.staging.sustain import kernels
from phenocourse.staging.sustain.likelihood import Likelihood

# With this many people at each stage, their drawn stages hold an ordering in place.
CROWDED = 60
_MOST_OFFERS, _STEPS_BETWEEN_OFFERS = 4, 5
_DISTANCES = np.array([-3, -2, -1, -1, -1, -1, 1, 1, 1, 1, 2, 3])


class Fit(NamedTuple):
    """`orderings` are subtypes by events. Draws of a chain have a first axis more."""

    log_likelihood: np.ndarray
    orderings: np.ndarray
    fractions: np.ndarray

    def at(self, where: object) -> Fit:
        return Fit(*(part[where] for part in self))  # type: ignore[call-overload]


@dataclass
class Chain:
    orderings: np.ndarray
    fractions: np.ndarray
    rng: np.random.Generator

    def run(self, likelihood: Likelihood, steps: int) -> Fit:
        """The state before each step."""
        likelihood, events = likelihood.quick, likelihood.events
        orderings, rng = self.orderings.copy(), self.rng
        places, (count, size) = events.places(orderings), orderings.shape
        draws = Fit(
            np.empty(steps), np.empty((steps, count, size), np.int16), np.empty((steps, count))
        )
        gains = np.empty((size, size))
        offers = min(len(likelihood) // (CROWDED * count * size), _MOST_OFFERS)
        for step in range(steps):
            if offers and step % _STEPS_BETWEEN_OFFERS == 0:
                self._offer_moves(likelihood, orderings, places, offers * _STEPS_BETWEEN_OFFERS)
            table, totals, by_person = likelihood.table(places, self.fractions)
            draws.log_likelihood[step] = by_person.sum()
            draws.orderings[step], draws.fractions[step] = orderings, self.fractions
            if likelihood.has_steps:
                for c, own in enumerate(table.reshape(count, size + 1, -1)):
                    noise = rng.gumbel(size=(size, size))
                    kernels.move_steps(
                        orderings[c],
                        places[c],
                        events.links,
                        likelihood.ratios,
                        own,
                        totals,
                        noise,
                        np.empty_like(totals),
                    )
                totals = table.sum(0)
            totals *= 1 - rng.random(len(totals), totals.dtype)
            sums = np.zeros((len(table), likelihood.design.shape[1]))
            kernels.draw_stages(
                table, totals, likelihood.design, np.zeros(len(totals), np.int32), sums
            )
            moments = likelihood.moments(sums.reshape(count, size + 1, -1))
            self.fractions = rng.dirichlet(1 + sums[:, -1].reshape(count, -1).sum(1))
            noise = -np.log(rng.standard_exponential((count, size, size)) + 1e-300)
            for c in range(count):
                kernels.move_events(
                    orderings[c],
                    places[c],
                    events.links,
                    events.levels,
                    moments[c],
                    noise[c],
                    gains,
                )
        self.orderings = orderings
        return draws

    def _offer_moves(
        self, likelihood: Likelihood, orderings: np.ndarray, places: np.ndarray, offers: int
    ) -> None:
        """Metropolis moves of an event by a few positions, with people's stages summed out."""
        events, (count, size), rng = likelihood.events, orderings.shape, self.rng
        each = likelihood.by_ordering(places)
        top = each.max(0)
        shares = np.exp(each - top) * self.fractions[:, None]
        for c, home, distance in zip(
            rng.integers(count, size=offers),
            rng.integers(size, size=offers),
            rng.choice(_DISTANCES, offers),
            strict=True,
        ):
            if not 0 <= home + distance < size:
                continue
            moved = np.insert(np.delete(orderings[c], home), home + distance, orderings[c, home])
            new_places = events.places(moved)
            if (new_places[events.links[:, kernels.BEFORE]] > new_places[:size]).any():
                continue
            share = (
                np.exp((likelihood.by_ordering(new_places[None])[0] - top).clip(-600, 600))
                * self.fractions[c]
            )
            others = np.delete(shares, c, 0).sum(0)
            if np.log((others + share) / (others + shares[c])).sum() > -rng.standard_exponential():
                orderings[c], places[c], shares[c] = moved, new_places, share
