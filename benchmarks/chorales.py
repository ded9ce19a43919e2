"""DeepMarkov on the JSB chorales: held-out likelihood, and speed beside Pyro.

python benchmarks/chorales.py [valid | test | speed] [option=value ...]
"""

import json
import sys
import time
import warnings
from ast import literal_eval

import numpy as np
from common import data_file, machine

import phenocourse as pc

KEYS = [str(note) for note in range(21, 109)]
SETTINGS = {
    "latent": 32,
    "width": 128,
    "memory": 256,
    "learning_rate": 3e-3,
    "batch_rows": 1100,
    "ridge": 12.0,
    "annealing": 3000,
    "max_epochs": 320,
    "validation": 0.0,
    "samples": 2000,
}


def rolls(part):
    pieces = json.loads(data_file("music/jsb_chorales.json").read_text())[part]
    return [
        np.array([np.isin(np.arange(21, 109), notes) for notes in piece], float) for piece in pieces
    ]


def likelihood(last, options):
    start = time.perf_counter()
    model = pc.DeepMarkov(**SETTINGS | options).fit(pc.Cohort.from_arrays(rolls("train"), KEYS))
    print(f"Fitted in {time.perf_counter() - start:.0f} s", flush=True)
    for part in ("valid", "test")[: 1 + (last == "test")]:
        cohort = pc.Cohort.from_arrays(rolls(part), KEYS)
        nll, bound = (
            -own(cohort).sum() / cohort.lengths.sum() for own in (model.log_likelihood, model.elbo)
        )
        print(
            f"{part}: NLL {nll:.3f}, ELBO bound {bound:.3f} a step; "
            f"{time.perf_counter() - start:.0f} s",
            flush=True,
        )


def speed():
    """A pass over the training pieces, at Pyro's layer sizes, in batches of about 20."""
    from pyro_dmm import epoch_runner
    from sequence_speed import side_by_side

    from phenocourse.core.descent import Descent
    from phenocourse.sequence.visits import Visits

    pieces, rng = rolls("train"), np.random.default_rng(0)
    cohort = pc.Cohort.from_arrays(pieces, KEYS)
    model = pc.DeepMarkov(
        100, width=200, emission_width=100, memory=600, batch_rows=1250, validation=0
    )
    model.preparation_ = model._prepared(cohort, rng)
    trainer = model._trainer(Visits.of(cohort).through(model.preparation_.encoded), rng)
    start, updates = Descent.start(trainer.start), -(-len(trainer.lanes[0]) // trainer.count)
    side_by_side(
        "An epoch:", ours=lambda: trainer.epoch(start, updates=updates), pyro=epoch_runner(pieces)
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    print(machine())
    if sys.argv[1] == "speed":
        speed()
    else:
        likelihood(
            sys.argv[1],
            {
                name: literal_eval(value)
                for name, value in (word.split("=") for word in sys.argv[2:])
            },
        )
