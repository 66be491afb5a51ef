"""Workers on Ray: how calls scale with their number, and what one costs beside the local pool's.

It runs itself under `scripts/with-ray`, beside a cluster of two nodes on this machine.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import report
from opserve_client import Client
from servers import BenchmarkError, Server, run_benchmark, serve_opserve
from throughput import ROUNDS, SECONDS, Post, requests_a_second
from timing import Trial, add_rounds_option, median_seconds

HERE = Path(__file__).resolve().parent
MANY, TARGET = 8, 6
SIZES = {"64 B": (16, 100), "1 MiB": (1 << 18, 10), "64 MiB": (1 << 24, 1)}  # numbers, and calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds_option(parser)
    options = parser.parse_args()
    if (address := os.environ.get("SANDBOX_RAY_ADDRESS")) is None:
        sandbox = str(HERE.parent / "scripts" / "with-ray")
        os.execv(sys.executable, [sys.executable, sandbox, sys.executable, *sys.argv])
    on_ray = "--ray", address, "--library", str(HERE / "cluster_ops.py")
    print(report.machine(), report.versions("ray"), sep="; ")
    with serve_opserve(*on_ray) as one:
        with serve_opserve(*on_ray, "--workers", str(MANY)) as many:
            _scale(one, many)
        with serve_opserve() as local:
            _cost({"Local": local, "Ray": one}, options.rounds)
            _ceiling({"Local": local, "Ray": one})


def _scale(one: Server, many: Server) -> None:
    rates: dict[Server, list[float]] = {one: [], many: []}
    for _ in range(3):
        for server, turns in rates.items():
            turns.append(_rate(server))
    slow, fast = map(statistics.median, rates.values())
    print(
        f"Calls a second of 50 ms each: {slow:.1f} with 1 worker, {fast:.1f} with {MANY}: "
        f"{fast / slow:.1f}x (target: {TARGET}x)"
    )


def _rate(server: Server, seconds: float = 4) -> float:
    def call_until(end: float) -> int:
        calls = 0
        while time.perf_counter() < end:
            if client.op("linger").forward([calls])[0] != calls:
                raise BenchmarkError("the cluster gave a wrong answer")
            calls += 1
        return calls

    with Client(server.url) as client, ThreadPoolExecutor(2 * MANY) as pool:
        start = time.perf_counter()
        return sum(pool.map(call_until, [start + seconds] * 2 * MANY)) / (
            time.perf_counter() - start
        )


def _cost(servers: dict[str, Server], rounds: int) -> None:
    clients = {name: Client(server.url) for name, server in servers.items()}
    columns = []
    for count, calls in SIZES.values():
        x = np.linspace(-1, 1, count, dtype=np.float32)
        trials = {
            name: Trial(
                lambda client=client, x=x: client.op("relu").forward([x])[0],
                lambda y, x=x: np.array_equal(y, np.maximum(x, 0)),
            )
            for name, client in clients.items()
        }
        columns.append(median_seconds(trials, rounds=rounds, calls=calls))
    rows = ([name, *(report.milliseconds(each[name]) for each in columns)] for name in servers)
    print(report.table(["ms a call", *SIZES], rows))
    for client in clients.values():
        client.close()


def _ceiling(servers: dict[str, Server]) -> None:
    """Here the cores are shared with everything else, so the gateway's own time is counted too."""
    for name, server in servers.items():
        post = Post(f"{server.url}/v1/ops/relu/forward", *_binary_call())
        before = _cpu_seconds(server.pid)
        rate = requests_a_second({name: post})[name]
        each = (_cpu_seconds(server.pid) - before) / (rate * ROUNDS * SECONDS)
        print(f"{name}: {rate:,.0f} calls a second, each with {each * 1e6:.0f} us of gateway CPU")


def _binary_call() -> tuple[dict[str, str], bytes]:
    head = b'{"inputs":[{"shape":[16],"parameters":{"binary_data_size":64}}]}'
    return {"Inference-Header-Content-Length": str(len(head))}, head + bytes(64)


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    run_benchmark(main)
