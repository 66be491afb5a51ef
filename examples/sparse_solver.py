"""Optimise through a SciPy sparse solver that is factorised once, on the server.

A source gives off a substance that spreads and drifts over a square, and decays into a second one
that does the same. Find the source from a map of the second. That takes two solves with one matrix.

    opserve serve --library examples/sparse_solver_ops.py
    python examples/sparse_solver.py [--url URL]

It needs SciPy and the extra `torch`.
"""

import argparse

import torch
from scipy import sparse

from opserve_client import Client
from opserve_client.torch import function

SIDE, DRIFT, DECAY = 32, 0.4, 0.5


def transport_matrix() -> sparse.csr_array:
    """Finite differences for diffusion, drift and decay. The drift makes it asymmetric."""
    bands = [-1 - DRIFT, 2 + DRIFT, -1]
    line = sparse.diags_array(bands, offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    return sparse.csr_array(sparse.kronsum(line, line) + DECAY * sparse.eye_array(SIDE**2))


def find_source(client: Client, steps: int) -> list[float]:
    axis = torch.linspace(0, 1, SIDE, dtype=torch.float64)
    truth = torch.exp(-((axis[:, None] - 0.3) ** 2 + (axis - 0.6) ** 2) / 0.02).flatten()
    source = torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.Adam([source], lr=0.05)

    init = {"matrix": transport_matrix()}
    with client.op("sparse_solve").create([truth.shape], ["float64"], init=init) as solver:
        solve = function(solver)
        observed = solve(DECAY * solve(truth))
        losses = []
        for _ in range(steps):
            loss = (solve(DECAY * solve(source)) - observed).square().sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Optimise through a served sparse solver.")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with Client(options.url) as client:
        losses = find_source(client, options.steps)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}")


if __name__ == "__main__":
    main()
