"""Run by torchrun: trains a stock and a converted network under DDP and FSDP2, and compares."""

import itertools
import warnings

import torch
from networks import Network, assert_close, image, kernels_run
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import dilconv


def shard(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (model.dilated, model.up, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, input_format):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    torch.manual_seed(distributed.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(image().contiguous(memory_format=input_format)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def trained(convert):
    first, last = torch.contiguous_format, torch.channels_last
    results = []
    for wrap, weight_format, input_format in [
        *itertools.product([DistributedDataParallel], (first, last), (first, last)),
        *itertools.product([shard], [first], (first, last)),
    ]:
        torch.manual_seed(0)
        model = Network().to(memory_format=weight_format)
        model = wrap(dilconv.convert(model) if convert else model)
        results.append(train(model, input_format))
        assert len(kernels_run(model, image())) == (6 if convert else 0)
    return results


def main():
    dilconv.options.vendor = False
    distributed.init_process_group("gloo")
    # Torch warns of strides once per process, and its own depthwise layer sets that off.
    warnings.filterwarnings("error", ".*(strides|layout contract)")
    results = trained(convert=True)
    warnings.simplefilter("ignore")
    assert_close(results, trained(convert=False))
    print("matched")
    distributed.barrier()
    distributed.destroy_process_group()


main()
