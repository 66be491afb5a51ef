"""Judging one element of a gradient by finite differences that know their own error.

No one step suits every function, and a float64 tensor may have been computed in float32. So
several steps are tried. Each gives an estimate, and an error from how far two half steps and the
two sides disagree, which is large under noise and near a kink or a jump. One precise estimate
that agrees confirms the gradient. To refute it takes two that agree with each other, and that miss
it by far more than their errors. Anything else decides nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve.core.tensors import Tensor

_TOLERANCE = 0.005
_MARGIN = 4  # an error is itself only an estimate
_PRECISE = 0.05  # of a slope
_STEPS = {  # by bytes in an element, and relative to its size
    8: (1e-4, 1e-2, 1e-3, 1e-6, 3e-2, 1e-1),
    4: (1e-2, 3e-3, 3e-2, 1e-3, 1e-1, 3e-1),
    2: (1e-1, 3e-1, 3e-2),
}

# From a value of the element to the weighted sum's change there, or NaN.
Change: TypeAlias = Callable[[Tensor], float]


class Estimate(NamedTuple):
    slope: float
    error: float


class Judgement(NamedTuple):
    right: bool | None  # None is undecided
    slope: float = math.nan


def judge(
    claimed: float, change: Change, x: Tensor, scale: float, rounding: float, least: float
) -> Judgement:
    """`scale` is the size of `x`'s kind, `rounding` the sum's, and `least` of a notable slope."""
    estimates: dict[float, Estimate] = {}
    misses = []
    for step in _STEPS[x.itemsize]:
        slope, error = _estimate(change, x, step * scale)
        allowed = _TOLERANCE * max(abs(slope), least)
        if abs(claimed - slope) + error <= allowed:
            return Judgement(True, slope)
        # Rounding can hide a change altogether, and then the differences look precise.
        hidden = rounding / (step * scale)
        estimates[step] = Estimate(slope, error + hidden)
        precise = error <= _PRECISE * abs(slope) + _MARGIN * hidden
        if precise and not abs(claimed - slope) <= _MARGIN * (error + hidden) + allowed:
            misses.append(step)
    if len(misses) < 2:
        return Judgement(None)
    best, *others = sorted(misses, key=lambda step: estimates[step].error)
    slope = estimates[best].slope
    gap = abs(claimed - slope) if math.isfinite(claimed) else math.inf
    seconded = any(_MARGIN * abs(estimates[step].slope - slope) < gap for step in others)
    # A long step can stride over a ripple or a pole that a shorter one feels.
    finer = [estimate for step, estimate in estimates.items() if step < best]
    disputed = any(abs(e.slope - slope) > max(e.error, gap / 2) for e in finer)
    return Judgement(False, slope) if seconded and not disputed else Judgement(None)


def _estimate(change: Change, x: Tensor, step: float) -> Estimate:
    # The distances are those between the values as the dtype rounds them.
    points = [np.asarray(float(x) + part * step, x.dtype) for part in (-1, -0.5, 0.5, 1)]
    far_left, left, right, far_right = (
        float(np.divide(change(point), float(point) - float(x))) for point in points
    )
    near, far = (left + right) / 2, (far_left + far_right) / 2
    # Curvature parts the two sides in proportion to the step, and a kink does at any step.
    kink = 2 * (right - left) - (far_right - far_left)
    return Estimate((4 * near - far) / 3, abs(near - far) + abs(kink))
