"""Fine-tune an MXNet checkpoint from PyTorch, under a new head.

The task is made up on the spot: tell how wide the stripes of a noisy image are. Start a server:

    python examples/fine_tune.py [--url URL] [--folder FOLDER]
    python examples/fine_tune.py --checkpoint resnet-18 --layer flatten0 --shape 3 224 224

Without a checkpoint it writes a small one, with random weights. It needs the extra `torch`.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from opserve_client import Client, save_params
from opserve_client.torch import Module

WIDTHS, IMAGES, BATCH = (3, 5, 9), 200, 32  # so the last batch is smaller than the others


class Stripes(Dataset[tuple[Tensor, int]]):
    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label, (angle, phase) = index % len(WIDTHS), 2 * math.pi * torch.rand(2)
        rows, columns = torch.arange(self.shape[1])[:, None], torch.arange(self.shape[2])
        across = rows * angle.sin() + columns * angle.cos()
        stripes = torch.sin(2 * math.pi * across / WIDTHS[label] + phase)
        return stripes + 0.3 * torch.randn(self.shape), label


def write_checkpoint(client: Client, prefix: Path, shape: tuple[int, int, int]) -> Path:
    """A ten-way classifier, in the files that MXNet's `save_checkpoint` writes."""
    sym, rng = client.sym, np.random.default_rng(0)
    net = sym.Convolution(sym.var("data"), kernel=(5, 5), num_filter=8, no_bias=True, name="conv")
    net = sym.relu(sym.BatchNorm(net, fix_gamma=False, name="norm"))
    net = sym.Flatten(sym.Pooling(net, pool_type="avg", global_pool=True), name="features")
    net = sym.SoftmaxOutput(sym.FullyConnected(net, num_hidden=10, name="fc"), name="softmax")
    args = {
        "conv_weight": rng.normal(0, 0.1, (8, shape[0], 5, 5)).astype("float32"),
        "fc_weight": rng.normal(0, 0.1, (10, 8)).astype("float32"),
        **{"norm_gamma": [1] * 8, "norm_beta": [0] * 8, "fc_bias": [0] * 10},
    }
    aux = {"norm_moving_mean": [0] * 8, "norm_moving_var": [1] * 8}
    net.save(f"{prefix}-symbol.json")
    save_params(f"{prefix}-0000.params", args, aux)
    return prefix


def fine_tune(model: nn.Module, images: Stripes, epochs: int) -> list[float]:
    loader = DataLoader(images, BATCH, shuffle=True, num_workers=2)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    model.train()
    for epoch in range(epochs):
        total = 0.0
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(batch)
        losses.append(total / len(images))
        print(f"Epoch {epoch + 1}: loss {losses[-1]:.3f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune an MXNet checkpoint from PyTorch.")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--checkpoint", type=Path, metavar="PREFIX")
    parser.add_argument("--epoch", type=int, default=0, help="of the checkpoint")
    parser.add_argument("--layer", default="features", help="the last one to keep")
    parser.add_argument("--shape", type=int, nargs=3, default=(1, 16, 16), help="of an image")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--folder", type=Path, default=Path("tuned"), help="for the results")
    options = parser.parse_args()
    folder, shape = options.folder, tuple(options.shape)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    with Client(options.url) as client:
        prefix = options.checkpoint or write_checkpoint(client, folder / "start", shape)
        body = Module.from_checkpoint(client, prefix, options.epoch, outputs=options.layer)
        with torch.no_grad():
            head = nn.Linear(body.eval()(torch.zeros(1, *shape)).numel(), len(WIDTHS))
        losses = fine_tune(nn.Sequential(body, nn.Flatten(), head), Stripes(shape), options.epochs)
        body.save_checkpoint(folder / "body", options.epochs)
    torch.save(head.state_dict(), folder / "head.pt")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}; see {folder}")


if __name__ == "__main__":
    main()
