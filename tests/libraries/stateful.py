"""The ways in which a stateful operator can keep what its backward reads."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from opserve import op


@op("b[n] -> x[n]")
class solve:
    def __init__(self, matrix):
        self.factors, self.forwards = scipy.sparse.linalg.splu(scipy.sparse.csc_array(matrix)), 0

    def forward(self, b):
        self.forwards += 1
        return self.factors.solve(b)

    def backward(self, dx):
        return self.factors.solve(dx, "T")


@op("x[n] -> y[n]")
class keeping_square:
    __slots__ = ("buffer", "read", "stack", "where", "x")

    def __init__(self, x_shape, *, where: str):
        self.where, self.buffer, self.stack = where, np.zeros(x_shape), []

    def forward(self, ctx, x):
        self.buffer[:] = self.x = x
        self.read = lambda: x
        self.stack.append(x)
        ctx.saved.x = self.buffer if self.where == "saved view" else x
        return x * x

    def backward(self, ctx, dy):
        return 2 * dy * self._recall(ctx)

    def _recall(self, ctx):
        if self.where == "caught":
            try:
                return self.x
            except Exception:
                return 0
        return {
            "attribute": lambda: self.x,
            "buffer": lambda: self.buffer,
            "closure": lambda: self.read(),
            "stack": lambda: self.stack.pop(),
        }.get(self.where, lambda: ctx.saved.x)()
