"""Trains a classifier whose output layer is split by class over the ranks of a torchrun job.

On one machine, over gloo:

    torchrun --nproc-per-node 2 examples/shard_classes.py

On several machines with GPUs, over NCCL, run this on each:

    torchrun --nnodes 2 --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint HOST:29400 \\
        examples/shard_classes.py --backend nccl

The losses are the same for any number of ranks.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import torchops

CLASSES, FEATURES, ROWS = 10_007, 64, 512


def train(steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # One seed, so that every rank has the same body and draws the same batches.
    torch.manual_seed(0)
    prototypes = torch.randn(CLASSES, FEATURES)
    body = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.LayerNorm(FEATURES)).to(device)
    own_classes = len(torch.arange(CLASSES).tensor_split(ranks)[rank])
    head = nn.Parameter(torch.zeros(own_classes, FEATURES, device=device))
    optimizer = torch.optim.Adam([*body.parameters(), head], lr=0.01)

    for step in range(1, steps + 1):
        labels = torch.randint(CLASSES, (ROWS,))
        samples = prototypes[labels] + 0.3 * torch.randn(ROWS, FEATURES)
        hidden = body(samples.to(device))
        loss = torchops.linear_cross_entropy(
            hidden, head, labels.to(device), z_loss=1e-4, group=dist.group.WORLD
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % 10 == 0 or step == 1):
            print(f"step {step:3}: loss {loss.item():.4f}", flush=True)

    if rank == 0:
        print(
            f"Sent per step: {5 * ROWS * 4 / 1024:.0f} KiB for the loss and "
            f"{ROWS * FEATURES * 4 / 1024:.0f} KiB for the features' gradient. "
            f"The whole logits are {ROWS * CLASSES * 4 / 1024:.0f} KiB."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun; --help shows how")
    device = torch.device("cpu")
    if arguments.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(arguments.backend)
    try:
        train(arguments.steps, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
