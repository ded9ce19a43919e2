"""The message of the status "stalled", which every optimiser shares."""


def describe_stall(reason: str) -> str:
    """Return the warning for a fit that stopped making progress away from an optimum.

    Parameters
    ----------
    reason : str
        The cause, starting in lower case, followed by the remedy.
    """
    return f"The fit stalled before convergence, so its estimates are unreliable: {reason}"
