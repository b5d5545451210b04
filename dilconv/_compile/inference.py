"""Runs an inference graph on the engine, or around it, with no compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dilconv import _passes as passes
from dilconv._compile.weights import Weights
from dilconv._engine.partition import Partition
from dilconv._passes import spellings
from dilconv._runtime import private
from dilconv._runtime.options import options


def suits_engine(module: fx.GraphModule) -> bool:
    """Whether the feature maps of a Dynamo graph are all float32, on the CPU."""
    values = private.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    is_wide = (
        t.dtype in (torch.float32, torch.float64) or not t.is_floating_point() for t in tensors
    )
    images = [t.dtype for t in tensors if t.is_floating_point() and t.dim() >= 3]
    has_floats = torch.float32 in images or not images
    return all(t.is_cpu for t in tensors) and all(is_wide) and has_floats


class _Graph:
    """Called as AOTAutograd calls a compiled graph: with a list of inputs, which it empties."""

    _boxed_call = True

    def __init__(
        self, stored: dict[int, bool], is_native: bool, module: fx.GraphModule, _: Any
    ) -> None:
        passes.rewrite(module.graph, "engine" if is_native else "torch")
        self._weights = Weights(module.graph, stored, greedy=True)
        self._module = module
        self._partition = Partition(module, self._weights.placeholders, is_native=is_native)

    @functools.cached_property
    def _on_ops(self) -> Partition:
        """Only ops can race their kernels, or pass a call to torch's."""
        return Partition(self._module, self._weights.placeholders, is_native=False)

    def _bind(self, constants: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
        return constants, self._partition.bind(constants)

    def __call__(self, args: list[Any]) -> Any:
        constants, bound = self._weights.current(args, self._bind)
        inputs = self._weights.others(args)
        args.clear()
        if options.autotune or options.algorithm == "vendor" or options._vendor_first:
            return self._on_ops.run(self._on_ops.bind(constants), *inputs)
        return self._partition.run(bound, *inputs)


def compile_inference(
    module: fx.GraphModule, example_inputs: Sequence[Any], stored: dict[int, bool]
) -> Callable[..., Any]:
    """Of a Dynamo graph that needs no gradients. `stored` marks its weights."""
    compiler = functools.partial(_Graph, stored, suits_engine(module))
    with private.override_composites(spellings.WHOLE | spellings.COMPOSITES):
        return private.aot_autograd(
            fw_compiler=compiler,
            decompositions=spellings.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
