"""It takes a node from the cluster for good, so it needs a sandbox of its own."""

import itertools
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opserve_client import Client, HandleGoneError, WorkerCrashedError
from support import LIBRARIES
from support.servers import RAY_ADDRESS, Rest, eventually, parent_of

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not RAY_ADDRESS, reason="test_sandbox.py runs it, beside a cluster"),
]


def test_losing_a_node_under_load_loses_only_its_handles(start_server):
    server = start_server("--workers", 4, "--library", LIBRARIES / "fixtures.py")
    raylet, workers = int(os.environ["SANDBOX_RAYLET"]), server.workers()
    doomed = [w["pid"] for w in workers if parent_of(parent_of(w["pid"])) == raylet]
    assert len(doomed) == 2
    clients = [Client(server.url, timeout=120) for _ in workers]
    arrays = [client.array([number]) for number, client in enumerate(clients)]
    homes = [int(c.op("whoami").forward([a])[0]) for c, a in zip(clients, arrays, strict=True)]
    outcomes, stop = Counter(), threading.Event()

    def load(client):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            x = np.full(20_000 if number % 2 else 4, number, "float32")
            try:
                assert_array_equal(client.op("negative").forward([x])[0], -x)
                outcomes["right"] += 1
            except WorkerCrashedError:
                outcomes["crashed"] += 1

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load, client) for client in clients]
        try:
            eventually(lambda: outcomes["right"] > 100)
            for pid in raylet, *map(parent_of, doomed):
                os.kill(pid, signal.SIGKILL)
            eventually(
                lambda: sum(w["restarts"] and bool(w["pid"]) for w in server.workers()) == 2, 120
            )
            served = outcomes["right"]
            eventually(lambda: outcomes["right"] > served + 100)
        finally:
            stop.set()
        assert [each.result() for each in loads] == [None] * 4
    assert outcomes["crashed"] <= 2 * len(clients)
    for number, (array, home) in enumerate(zip(arrays, homes, strict=True)):
        if home in doomed:
            with pytest.raises(HandleGoneError, match="is lost"):
                array.numpy()
        else:
            assert array.numpy() == number
    assert len({worker["node"] for worker in server.workers()}) == 1
    with Rest(server.url) as rest:
        assert 'opserve_restarts_total{cause="node"} 2' in rest.get("/metrics").text
