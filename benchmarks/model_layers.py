"""Each distinct convolution of the public models, against PyTorch's."""

import argparse
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import contenders, training, zoo
from benchmarks.layers import Layer
from benchmarks.results import Result


def distinct_layers(model: nn.Module, input: Tensor, family: str) -> list[Layer]:
    """Each different convolution that the model runs, named by a line that `--table` accepts."""
    found = {}

    def note(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        batch, channels, *size = inputs[0].shape
        sizes = size, conv.kernel_size, conv.stride, conv.dilation, conv.padding
        axes = ("x".join(map(str, values)) for values in sizes)
        fields = batch, channels, conv.out_channels, *axes, conv.groups, int(conv.bias is not None)
        line = ",".join(map(str, fields))
        found[line] = dataclasses.replace(Layer.parse(f",{family},{line}"), name=line)

    convs = [m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    hooks = [conv.register_forward_pre_hook(note) for conv in convs]
    with torch.no_grad():
        model.eval()(input)
    for hook in hooks:
        hook.remove()
    return list(found.values())


def layers(args: argparse.Namespace) -> Result:
    """public models: each distinct layer against PyTorch, the worst first"""
    result = Result("Layers of public models", notes=[training.LEGEND])
    result.notes.append("A layer is named by its columns of the layer table, from `batch` on.")
    quick = argparse.Namespace(**{**vars(args), "budget": args.budget / 3})
    for name in zoo.available(result, args):
        for layer in contenders.progress(distinct_layers(*zoo.load(name, args.smoke), name)):
            result.rows += [training.measure(layer, p, quick) for p in args.passes or ("step",)]
    result.rows.sort(key=lambda row: row["worst"] or 0)
    result.target("every layer, either format", min, result.column("worst"), 1)
    slower = [float(worst < 1) for worst in result.column("worst")]
    result.target(f"layers slower than stock, of {len(slower)}", sum, slower, 0, at_most=True)
    return result
