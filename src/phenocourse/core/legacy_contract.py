"""The input contract of a model file of format version 4 or earlier, from what else it holds."""

from collections.abc import Sequence

import numpy as np

from phenocourse.core.features import Features
from phenocourse.core.input_contract import RANGE_TAIL, InputContract, list_inputs
from phenocourse.core.reference import Reference

_REFERENCE_TAIL = 0.1


def recover_contract(preparation: Features, reference: Reference | None) -> InputContract:
    """Fill in each entry from the scaling in `preparation`, or else from `reference`."""
    contract, ranges = (
        InputContract.create_unknown(preparation.input_schema),
        preparation.get_ranges(),
    )
    columns = {name: index for index, name in enumerate(reference.names if reference else ())}
    for index, (_, variable) in enumerate(list_inputs(preparation.input_schema)):
        column = next((columns[name] for name in variable.column_names if name in columns), None)
        quantiles: Sequence[float] = ranges.get(variable.name, [np.nan] * 3)
        tail = RANGE_TAIL
        if reference and column is not None:
            contract.frequency[index] = reference.present[column]
            if np.isnan(quantiles[0]):
                quantiles, tail = reference.knots[::2, column].tolist(), _REFERENCE_TAIL
        if variable.kind == "continuous":
            contract.low[index], contract.median[index], contract.high[index] = quantiles
            contract.tail[index] = tail
    contract.windows[2] = preparation.get_median_window()
    return contract
