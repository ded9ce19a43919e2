"""What a fit says of itself."""

from dataclasses import dataclass

import numpy as np

from phenocourse.staging.pseudotime.ordering import Ordering

# Under this median correlation with its bootstrap refits, an order is not to be relied on.
STABLE = 0.8


@dataclass(frozen=True)
class PathResult:
    """`status` is 'converged' or 'doubtful'.

    It is doubtful if the order is unstable, no feature follows it, or its curve is at no optimum.
    """

    status: str
    message: str

    @classmethod
    def of(
        cls, ordering: Ordering, has_root: bool, agreement: np.ndarray, changes: np.ndarray
    ) -> PathResult:
        """`changes` says of each tested feature whether it changes."""
        curve, doubts = ordering.curve, []
        words = [f"The path has {curve.ends} end{'s' * (curve.ends > 1)}."]
        if ordering.is_straight:
            words.append("It is straight: held-out people gave too little evidence of a bend.")
        if not has_root:
            words.append("With no root, its direction is arbitrary.")
        elif np.count_nonzero(curve.parent == 0) > 1:
            words.append("The root is at no tip of the tree, so the path leaves it several ways.")
        if ordering.follows_root:
            words.append(
                "The samples differ most in ways that do not set the root apart, so the path "
                "follows the direction that does. The root is thus early by construction."
            )
        if len(agreement) and (order := np.median(agreement[:, 0])) < STABLE:
            doubts.append(
                f"The order is unstable: its median correlation with refits is {order:z.2f}."
            )
        if len(agreement) and (same := np.mean(agreement[:, 2] == curve.ends)) < 0.5:
            words.append(f"Its branches are uncertain: {same:.0%} of refits have as many ends.")
        if len(changes) and not changes.any():
            doubts.append("No feature follows the order that the others give: it may be noise.")
        if not ordering.converged:
            doubts.append("The smoothing of the curve reached its iteration limit.")
        return cls("doubtful" if doubts else "converged", " ".join(words + doubts))
