"""The operator that `cluster.py` scales."""

import time

from opserve import op


@op("x[...] -> y[...]")
def linger(x):
    time.sleep(0.05)
    return x
