"""Run by torchrun: trains a network under DDP and FSDP2, eagerly and through the backend."""

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import dilconv


class Block(nn.Module):
    """FSDP2's hooks break the graph, and Dynamo starts none in a forward of torch's own."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(176, 176, 3, padding=2, dilation=2)  # more than one bucket

    def forward(self, x):
        return self.conv(x).relu()


def replicate(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)  # Dynamo splits at each bucket


def shard(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh)
    return model


def trained(wrap, compile):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(Block(), Block()))
    run = torch.compile(model, backend="dilconv") if compile else model
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    torch.manual_seed(distributed.get_rank())

    def step():
        optimizer.zero_grad()
        run(torch.randn(2, 176, 5, 5)).square().mean().backward()
        optimizer.step()

    step()
    with torch.profiler.profile() as profile:
        step()
    assert any(event.name == "aten::convolution" for event in profile.events()) != compile
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def main():
    dilconv.options.vendor = False
    distributed.init_process_group("gloo")
    for wrap in (replicate, shard):
        torch.testing.assert_close(trained(wrap, True), trained(wrap, False))
    print("matched")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
