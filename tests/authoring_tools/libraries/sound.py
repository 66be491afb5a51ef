"""Right operators, each awkward in a way that could raise a false alarm."""

import mxnet as mx
import numpy as np

from opserve import op


@op("x[...]:float -> y[...]")
def kinks(x):
    return np.abs(x * 20 - np.round(x * 20))


@kinks.backward
def _(dy, x):
    return dy * 20 * np.sign(x * 20 - np.round(x * 20))


@op("x[...]:float32 -> y[...]:float32")
def ripple(x):
    return x + np.sin(300 * x) / 300


@ripple.backward
def _(dy, x):
    return dy * (1 + np.cos(300 * x))


@op("x[...]:float32 -> y[...]:float32")
def pole(x):
    return 1 / (x - 1)


@pole.backward
def _(dy, y):
    return -dy * y * y


pole.sample(x=np.array([0.997, 1.02, *np.linspace(1.1, 2, 8)], np.float32))


@op("x[...]:float -> y[...]")
def cancels(x):
    """It computes in float32 whatever it is given, and loses two more digits."""
    return ((np.sin(x).astype(np.float32) + 100) - 100).astype(x.dtype)


@cancels.backward
def _(dy, x):
    return dy * np.cos(x)


@op("x[...]:float -> y[...]")
def noisy(ctx, x):
    return x * ctx.rng.standard_normal(x.shape).astype(x.dtype)


@noisy.backward
def _(ctx, dy):
    return dy * ctx.rng.standard_normal(dy.shape).astype(dy.dtype)


@op("x[...]:float -> y[...]", name="counts")
class Counts:
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls

    def backward(self, dy):
        return dy * self.calls


@op("table[rows, 7]:float, rows_wanted[n]:int64, keep[n]:bool -> y[n, 7]")
def lookup(table, rows_wanted, keep):
    return table[rows_wanted] * keep[:, None]


@lookup.backward
def _(dy, table_shape, rows_wanted, keep):
    dtable = np.zeros(table_shape, dy.dtype)
    np.add.at(dtable, rows_wanted, dy * keep[:, None])
    return {"table": dtable}


@op("x[...]:float -> y[...]", surrogates="x")
def straight_through(x):
    return np.round(x)


@straight_through.backward
def _(dy):
    return dy


@op("x[...]:float -> y[...]")
def loss(x):
    return x


@loss.backward
def _(x):
    return 2 * x


@op("b[n]:float64 -> x[n]:float64", name="solve")
class Solve:
    def __init__(self, matrix):
        self.inverse = np.linalg.inv(matrix)

    def forward(self, b):
        return self.inverse @ b

    def backward(self, dx):
        return self.inverse.T @ dx


Solve.sample(matrix=np.array([[2.0, 1], [0, 3]]), b=(2,))


class Drop(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.mask = mx.nd.array(np.random.rand(*in_data[0].shape) < self.keep)
        self.assign(out_data[0], req[0], mx.nd.array(in_data[0].asnumpy()) * self.mask)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], mx.nd.array(out_grad[0].asnumpy()) * self.mask)


@mx.operator.register("drop")
class DropProp(mx.operator.CustomOpProp):
    def __init__(self, keep):
        super().__init__()
        self.keep = float(keep)

    def create_operator(self, ctx, shapes, dtypes):
        drop = Drop()
        drop.keep = self.keep
        return drop
