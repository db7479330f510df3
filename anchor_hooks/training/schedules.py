"""The published recipe's schedules. Each is a function of the share of the run that is done, from 0 to 1."""

import math
from collections.abc import Callable

__all__ = ["anchor", "anti_subspace", "learning_rate"]

Schedule = Callable[[float], float]


def learning_rate(peak: float) -> Schedule:
    """A linear warm-up over the first tenth of the run, then a cosine decay to a hundredth.

    Args:
        peak: The highest value.
    """

    def schedule(done: float) -> float:
        height = done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
        return peak * (0.01 + 0.99 * height)

    return schedule


def anchor(peak: float) -> Schedule:
    """Rises from 0 over the first tenth of the run, and falls to a tenth over the last.

    Args:
        peak: The value in between.
    """
    return lambda done: peak * _smoothstep(done / 0.1) * _ending(done)


def anti_subspace(scale: float) -> Schedule:
    """Starts high, to clear the axis, and falls throughout the run.

    Args:
        scale: It starts at 2.5 times this, and ends at 0.03 times.
    """
    return lambda done: scale * (2.5 - 2.2 * _smoothstep(done / 0.9)) * _ending(done)


def _smoothstep(x: float) -> float:
    x = min(max(x, 0.0), 1.0)
    return 6 * x**5 - 15 * x**4 + 10 * x**3


def _ending(done: float) -> float:
    return 1 - 0.9 * _smoothstep((done - 0.9) / 0.1)
