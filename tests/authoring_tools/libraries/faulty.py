"""Operators with one fault each, and some that cannot be checked without help."""

import itertools
import os

import mxnet as mx
import numpy as np

from opserve import op


@op("x[m, k]:float, w[k, n], b[n] -> y[m, n]")
def one_input_off(x, w, b):
    return x @ w + b


@one_input_off.backward
def _(dy, x, w):
    return dy @ w.T, 1.02 * x.T @ dy, dy.sum(0)


@op("x[...]:float -> y[...]")
def one_element_off(x):
    return x * 3


@one_element_off.backward
def _(dy):
    dx = dy * 3
    dx[(1,) * dx.ndim] *= 0.98
    return dx


one_element_off.sample(x=(3, 4))


@op("x[...]:float -> y[...]")
def forgets_attribute(x, *, factor: float = 1.0):
    return factor * x


@op("x[...]:float -> y[...]")
def rounds(x):
    return np.round(x)


@forgets_attribute.backward
@rounds.backward
def _(dy):
    return dy


@op("x[...]:float -> y[...]")
def forgets_head(x):
    return x * x


@forgets_head.backward
def _(dy, x):
    return 2 * x


@op("x[...]:float -> y[...]")
def nan_gradient(x):
    return np.abs(x)


@nan_gradient.backward
def _(dy, x):
    return dy * np.sqrt(x) ** 2 / x


@op("x[...]:float -> y[...]")
def backward_raises(x):
    return x


@backward_raises.backward
def _(dy):
    raise RuntimeError("not \x1b[31myet")


@op("x[m, n] -> y[m, n]")
def transposes(x):
    return x.T


@op("x[...] -> y[...]")
def promotes(x):
    return x * np.ones(x.shape)


@op("x[...] -> y[...]")
def writes(x):
    x += 1
    return x


@op("x[...] -> y[...]")
def exits(x):
    os._exit(3)


@op("x[...] -> y[...]", name="close_raises")
class CloseRaises:
    def forward(self, x):
        self.used = True
        return x

    def close(self):
        del self.used


class Sums(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0].sum(axis=1))


@mx.operator.register("sums")
class SumsProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Sums()


@op("a[n, n]:float -> factor[n, n]")
def cholesky(a, *, method: str):
    assert method == "plain"
    return np.linalg.cholesky(a - 10 * np.eye(len(a), dtype=a.dtype))


@op("x[...] -> y[...]")
def half_done(x, *, fast: bool = False):
    if fast:
        raise NotImplementedError
    return x


_calls = itertools.count()


@op("x[...]:float -> y[...]")
def drifts(x):
    return x + next(_calls)


@drifts.backward
def _(dy):
    return dy
