"""What a callback to a host costs beside a plain HTTP call, and whether instances leak."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import report
from memory import status_bytes
from opserve_client import Client
from servers import BenchmarkError, Server, run_benchmark, serve_opserve
from timing import Trial, add_rounds_option, median_seconds

LIBRARY = Path(__file__).with_name("hosted_ops.py")
TARGET = 3
MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds_option(parser)
    parser.add_argument("--cycles", type=int, default=10_000)
    options = parser.parse_args()
    print(report.machine())
    with serve_opserve() as server, Client(server.url, transport="http") as client:
        for transport in "http", "auto":
            with _host(server, transport):
                _time(client, transport, options.rounds)
        with _host(server, "auto") as pid:
            pids = {"host": pid, "gateway": server.pid}
            _cycle(client, pids | {"worker": client.server()["workers"][0]["pid"]}, options.cycles)


@contextmanager
def _host(server: Server, transport: str) -> Iterator[int]:
    command = [sys.executable, "-m", "opserve", "host", LIBRARY, "--url", server.url]
    variables = {"OPSERVE_TRANSPORT": transport, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            if not (line := process.stderr.readline()).startswith("lending"):
                raise BenchmarkError(f"the host did not start: {line}")
            yield process.pid
        finally:
            process.terminate()


def _time(client: Client, transport: str, rounds: int) -> None:
    x = np.arange(-8, 8, dtype=np.float32)
    with client.op("relu").create([x.shape]) as own, client.op("lent").create([x.shape]) as lent:
        calls = {
            "plain": lambda: own.forward([x]),
            "hosted": lambda: lent.forward([x]),
            "single": lambda: client.op("lent").forward([x]),
        }
        trials = {
            name: Trial(call, lambda outputs: np.array_equal(outputs[0], np.maximum(x, 0)))
            for name, call in calls.items()
        }
        seconds = median_seconds(trials, rounds=rounds, calls=100)
    plain, hosted, single = map(report.milliseconds, seconds.values())
    ratio = (seconds["hosted"] - seconds["plain"]) / seconds["plain"]
    print(
        f"Host on {transport}: a plain HTTP call {plain} ms, with a callback {hosted} ms, and "
        f"without an instance {single} ms. The callback costs {ratio:.1f} calls (target: {TARGET})."
    )


def _cycle(client: Client, pids: dict[str, int], cycles: int) -> None:
    def run(count: int) -> list[float]:
        for _ in range(count):
            client.op("lent").create([(16,)]).destroy()
        return [status_bytes(pid, "VmRSS") / MIB for pid in pids.values()]

    before, after = run(200), run(cycles)
    for role, first, last in zip(pids, before, after, strict=True):
        print(f"{cycles:,} cycles of create and destroy: the {role} {first:.1f} to {last:.1f} MiB")
    if live := client.op("live").forward([0])[0]:
        raise BenchmarkError(f"{live} instances were not destroyed exactly once")


if __name__ == "__main__":
    run_benchmark(main)
