"""Walking over a cohort in parts of bounded size, and adding up their results."""

from collections.abc import Callable, Iterable, Iterator

from phenocourse.cohort.shard import Shard, record_runs
from phenocourse.running.parts import total

# 268 MB of float64. Quantiles are kept only from 30 people or more.
_MAX_SAMPLE_CELLS, _MIN_SAMPLE_SIZE = 2**25, 40


def map_sum[Part, Result](measure: Callable[[Part], Result], parts: Iterable[Part]) -> Result:
    """Add up arrays, or tuples of them, holding one part's result at a time."""
    return total(map(measure, parts))


def chunks(shards: Iterable[Shard], cells: int = 2**21) -> Iterator[Shard]:
    """Runs of whole records, in order, of about `cells` cells if made dense."""
    for shard in shards:
        runs = record_runs(shard.offsets, shard.features.shape[1], cells)
        yield from map(shard.take, runs) if len(runs) > 1 else [shard]


def get_min_sample_size(preferred: int, record_cells: float) -> int:
    """Return the fewest records for a sample that is held in memory.

    Parameters
    ----------
    preferred
        The minimum for records of ordinary size.
    record_cells
        The mean number of cells in a record. Very large records lower the minimum.
    """
    return min(preferred, max(int(_MAX_SAMPLE_CELLS / max(record_cells, 1)), _MIN_SAMPLE_SIZE))
