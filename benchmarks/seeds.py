"""How far the bootstrap's seed moves an interval, and how often it changes a verdict."""

import numpy as np

from phenocourse.evaluation.bootstrap import Resamples, interval

PEOPLE, REPLICATES, SEED_COUNT = 300, 1000, 100
Z_SCORES = (1.75, 1.8, 1.85, 1.9, 1.93, 1.99, 2.02, 2.07, 2.12, 2.17)


def compute_lower_bounds(z_score: float, seed: int) -> list[float]:
    """Return the lower bound of a mean in standard errors, before and after refinement."""
    values = np.linspace(-1, 1, PEOPLE)
    values = (values / values.std() + z_score / PEOPLE**0.5) / PEOPLE**0.5
    resamples = Resamples(PEOPLE, REPLICATES, seed)
    draws = resamples.draws(lambda counts: {"mean": values @ counts})["mean"]
    refined = resamples.refine(draws, lambda counts: values @ counts, 0)
    return [interval(draws)[1], interval(refined)[1]]


def main() -> None:
    print("z; SD of the bound and share of seeds with the rarer verdict, fixed and then refined")
    for z_score in Z_SCORES:
        bounds = np.array([compute_lower_bounds(z_score, seed) for seed in range(SEED_COUNT)])
        significant = (bounds > 0).mean(0)
        print(z_score, bounds.std(0).round(3), np.minimum(significant, 1 - significant).round(2))


if __name__ == "__main__":
    main()
