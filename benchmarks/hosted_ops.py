"""The operators that `hosted.py` lends."""

import numpy as np

from opserve import op

_census = [0]


@op("x[...] -> y[...]", name="lent")
class Lent:
    def __init__(self):
        self.ballast = np.ones(8192)  # so that a leak shows
        _census[0] += 1

    def forward(self, x):
        return np.maximum(x, 0)

    def close(self):
        _census[0] -= 1


@op("x[] -> count[]")
def live(x):
    return _census[0]
