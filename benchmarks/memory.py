"""How much memory opserve takes to serve a large tensor."""

from pathlib import Path

import httpx
import numpy as np

from contenders import Tensor, relu
from opserve_client import Client
from servers import BenchmarkError, serve_opserve

CALLS = 5  # Enough for a buffer that is kept from each call to show.


def growth(x: Tensor) -> dict[str, int]:
    """Return the bytes by which gateway and worker each peak above idle, serving `relu(x)`.

    The server is a fresh one, since a peak never falls. The sum errs high: a page that the two
    processes share counts in both, and their peaks need not coincide.
    """
    expected = relu(x)
    with serve_opserve() as server, Client(server.url, transport="stream") as client:
        (worker,) = httpx.get(f"{server.url}/v1/server").raise_for_status().json()["workers"]
        pids = {"gateway": server.pid, "worker": worker["pid"]}
        idle = {role: status_bytes(pid, "VmRSS") for role, pid in pids.items()}
        operator = client.op("relu")
        for _ in range(CALLS):
            if not np.array_equal(operator.forward([x])[0], expected):
                raise BenchmarkError("opserve gave a wrong answer")
        return {role: status_bytes(pid, "VmHWM") - idle[role] for role, pid in pids.items()}


def status_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return int(fields[field].removesuffix("kB")) * 1024
