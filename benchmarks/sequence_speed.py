"""HiddenMarkov and LinearStateSpace beside hmmlearn and dynamax, on simulated records.

python benchmarks/sequence_speed.py [hmm-step | hmm-fit | linear-step]
"""

import json
import logging
import subprocess
import sys
import time
import warnings

import numpy as np
from common import machine

import phenocourse as pc

FEATURES, STATES, ROWS, STARTS, RUNS = 20, 8, 50, 5, 9


def states(lengths, seed=0):
    """States overlap: neighbours differ by about half a standard deviation in each feature."""
    rng = np.random.default_rng(seed)
    moves = np.cumsum(0.85 * np.eye(STATES) + 0.15 * rng.dirichlet(np.ones(STATES), STATES), axis=1)
    path = [rng.integers(STATES, size=len(lengths))]
    for _ in range(lengths.max() - 1):
        path.append((moves[path[-1], :-1] < rng.random((len(lengths), 1))).sum(1))
    means, spreads = (
        rng.normal(0, 0.5, (STATES, FEATURES)),
        rng.uniform(0.7, 1.3, (STATES, FEATURES)),
    )
    return [
        rng.normal(means[own[:n]], spreads[own[:n]])
        for own, n in zip(np.array(path).T, lengths, strict=True)
    ]


def latents(size, gaps):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(2000, ROWS, size))
    for t in range(1, ROWS):
        z[:, t] = 0.9 * z[:, t - 1] + 0.4 * z[:, t]
    x = z @ rng.normal(size=(size, FEATURES)) + rng.normal(size=(2000, ROWS, FEATURES))
    return np.where(rng.random(x.shape) < gaps, np.nan, x)


def side_by_side(title, **runs):
    """In turn, after one call each that compiles."""
    seconds = {name: [] for name in runs}
    for _ in range(RUNS + 1):
        for name, run in runs.items():
            time.sleep(0.15)  # Until the threads of the one before stop spinning.
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: np.median(own[1:]) for name, own in seconds.items()}
    print(
        title,
        *(f"{name} {s:.4f} s ({s / medians['ours']:.1f}x)" for name, s in medians.items()),
        flush=True,
    )


def prepared(model, slices):
    from phenocourse.sequence.visits import Visits

    cohort = pc.Cohort.from_arrays(list(slices))
    model.set_params(max_iterations=3).fit(cohort)
    return model, Visits.of(cohort).through(model.preparation_.encoded)


def hmm_step():
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM
    from hmmlearn.hmm import GaussianHMM

    from phenocourse.sequence.hmm.fitting import laid_out

    slices = states(np.full(2000, ROWS))
    model, visits = prepared(pc.HiddenMarkov(STATES), slices)
    chain, stacked = model._engine, np.concatenate(slices)
    blocks = laid_out(chain.form, visits)
    peer = GaussianHMM(STATES, n_iter=1, implementation="scaling", random_state=0).fit(
        stacked, [ROWS] * 2000
    )
    peer.init_params = ""
    other, batch = DiagonalGaussianHMM(STATES, FEATURES), jax.numpy.array(np.array(slices))
    parameters, properties = other.initialize(
        jax.random.key(0), method="kmeans", emissions=batch[:50]
    )

    @jax.jit
    def step(parameters, batch):
        sums, _ = jax.vmap(lambda own: other.e_step(parameters, own))(batch)
        return other.m_step(
            parameters, properties, sums, other.initialize_m_step_state(parameters, properties)
        )[0]

    side_by_side(
        "An EM step of the HMM:",
        ours=lambda: chain.form.step(chain.parameters, blocks=blocks),
        hmmlearn=lambda: peer.fit(stacked, [ROWS] * 2000),
        dynamax=lambda: jax.block_until_ready(step(parameters, batch)),
    )


def whole_fit(name, seed):
    """In a process of its own, so that imports count. hmmlearn stops at our tolerance."""
    lengths = np.random.default_rng(seed).integers(10, 91, 5000)
    slices = states(lengths, seed)
    start = time.perf_counter()
    if name == "ours":
        cohort = pc.Cohort.from_arrays(slices)
        model = pc.HiddenMarkov(STATES, starts=STARTS).fit(cohort)
        seconds, best = time.perf_counter() - start, model.log_likelihood(cohort).sum()
    else:
        from hmmlearn.hmm import GaussianHMM

        stacked, options = (
            np.concatenate(slices),
            {"n_iter": 200, "tol": 1e-5 * lengths.sum() / 4, "implementation": "scaling"},
        )
        fits = [
            GaussianHMM(STATES, random_state=n, **options).fit(stacked, lengths)
            for n in range(STARTS)
        ]
        seconds, best = (
            time.perf_counter() - start,
            max(fit.score(stacked, lengths) for fit in fits),
        )
    print(json.dumps([seconds, best / lengths.sum()]))


def hmm_fit():
    for seed in range(3):
        (ours, our_fit), (theirs, their_fit) = (
            json.loads(subprocess.check_output([sys.executable, __file__, "one", name, str(seed)]))
            for name in ("ours", "hmmlearn")
        )
        print(
            f"A whole fit: ours {ours:.2f} s, {our_fit:.5f} a row; hmmlearn {theirs:.1f} s, "
            f"{their_fit:.5f} ({theirs / ours:.0f}x)",
            flush=True,
        )


def linear_step():
    for size in (4, 8):
        for gaps in (0, 0.3):
            one_linear_step(size, gaps)


def one_linear_step(size, gaps):
    """With gaps, dynamax gives each blank a huge variance, and does only the E step."""
    import jax
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_smoother

    from phenocourse.sequence.linear.fitting import Problem

    values = latents(size, gaps)
    model, visits = prepared(pc.LinearStateSpace(size), values)
    problem, peer = (
        Problem(model.preparation_, visits, size, 2.0),
        LinearGaussianSSM(size, FEATURES),
    )
    (parameters, properties), batch = peer.initialize(jax.random.key(0)), jax.numpy.array(values)

    def with_gaps(parameters, own):
        noise = jax.vmap(jax.numpy.diag)(jax.numpy.where(own == own, 1.0, 1e6))
        found = lgssm_smoother(
            parameters._replace(emissions=parameters.emissions._replace(cov=noise)),
            jax.numpy.nan_to_num(own),
        )
        return (
            found.smoothed_means.sum(0),
            found.smoothed_covariances.sum(0),
            found.smoothed_cross_covariances.sum(0),
        )

    @jax.jit
    def step(parameters, batch):
        if gaps:
            return jax.vmap(lambda own: with_gaps(parameters, own))(batch)
        return peer.m_step(
            parameters,
            properties,
            jax.vmap(lambda own: peer.e_step(parameters, own))(batch)[0],
            None,
        )[0]

    side_by_side(
        f"An EM step of {size} latents, {gaps:.0%} gaps:",
        ours=lambda: problem.step(model._engine.parameters),
        dynamax=lambda: jax.block_until_ready(step(parameters, batch)),
    )


if __name__ == "__main__":
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["one"]:
        whole_fit(sys.argv[2], int(sys.argv[3]))
    else:
        print(machine())
        for name in sys.argv[1:] or ["hmm-step", "hmm-fit", "linear-step"]:
            {"hmm-step": hmm_step, "hmm-fit": hmm_fit, "linear-step": linear_step}[name]()
