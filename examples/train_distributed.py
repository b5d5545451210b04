"""Trains a converted network on several processes.

torchrun --nproc-per-node=2 examples/train_distributed.py [--shard]

The same file runs on several machines under torchrun's `--nnodes` and `--rdzv-endpoint`.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dilconv


def build_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=4, dilation=4),
        nn.ReLU(),
        nn.Conv2d(16, 3, 1),
    )


def train(device: str, shard: bool, steps: int) -> None:
    torch.manual_seed(0)
    model = dilconv.convert(build_network()).to(device)  # the only change
    if shard:
        fully_shard(model, mesh=init_device_mesh(device, (distributed.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    torch.manual_seed(distributed.get_rank())
    for step in range(steps):
        clean = torch.rand(4, 3, 32, 32, device=device)
        loss = nn.functional.mse_loss(model(clean + 0.1 * torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if distributed.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a converted network on several processes.")
    parser.add_argument("--shard", action="store_true", help="FSDP2 in place of DDP")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpus else "gloo")

    # The model must go first. As a group's last owner, DDP can deadlock while freeing it.
    train(device, args.shard, args.steps)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
