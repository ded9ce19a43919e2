"""The lasso's stable features do not depend on the seed or on Monte Carlo error."""

import numpy as np

import phenocourse as pc


def test_selection_frequencies_do_not_depend_on_the_seed():
    cohort = pc.simulate.progression(100, 12).cohort
    first, second = (
        pc.FusedSparseGroupLasso(sparsity=5, fusion=5, grouping=5, halves=20, random_state=seed)
        .fit(cohort)
        .stability_
        for seed in (0, 1)
    )
    np.testing.assert_array_equal(first, second)
    # Frequencies that are not multiples of 1/20 show that borderline cells got further halves.
    assert not np.allclose(20 * first, np.round(20 * first))
