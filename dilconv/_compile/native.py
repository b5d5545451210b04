"""Runs a graph on the engine, or around it, with no compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from dilconv import _passes as passes
from dilconv._compile.weights import Weights
from dilconv._engine.partition import Partition
from dilconv._passes import nodes, spellings
from dilconv._runtime import private
from dilconv._runtime.options import options


def suits_engine(module: fx.GraphModule) -> bool:
    """Whether a Dynamo graph has CPU tensors that wrap no others, and not only float64 images."""
    values = private.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    images = [t for t in tensors if t.is_floating_point() and t.dim() >= 3]
    are_plain = all(t.is_cpu and not hasattr(t, "__tensor_flatten__") for t in tensors)
    return are_plain and (not images or any(map(nodes.is_computed, images)))


class _Graph:
    """Called as AOTAutograd calls a compiled graph: with a list of inputs, which it empties."""

    def __init__(
        self, stored: dict[int, bool], is_native: bool, module: fx.GraphModule, _: Any
    ) -> None:
        self._boxed_call = True  # of the object, since Dynamo's wrappers copy only those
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
        # Autograd would forbid writing to a result that it knew for a view.
        with private.below_views():
            if options.autotune or options.algorithm == "vendor" or options._vendor_first:
                return self._on_ops.run(self._on_ops.bind(constants), inputs)
            return self._partition.run(bound, inputs)


def _for_inference(stored: dict[int, bool], is_native: bool, module: Any, examples: Any) -> _Graph:
    passes.rewrite(module.graph, "engine" if is_native else "torch")
    return _Graph(stored, is_native, module, examples)


def compile_inference(
    module: fx.GraphModule, example_inputs: Sequence[Any], stored: dict[int, bool]
) -> Callable[..., Any]:
    """Of a Dynamo graph that needs no gradients. `stored` marks its weights."""
    with private.override_composites(spellings.WHOLE | spellings.COMPOSITES):
        return private.aot_autograd(
            fw_compiler=functools.partial(_for_inference, stored, suits_engine(module)),
            decompositions=spellings.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, example_inputs)


def _split_directions(module: fx.GraphModule, examples: Any, **settings: Any) -> Any:
    """The passes decide what is saved, unless the model does with checkpoints."""
    passes.rewrite(module.graph, "engine")
    module.recompile()
    split = (
        private.split_by_min_cut if passes.has_checkpoints(module.graph) else private.split_as_is
    )
    return split(module, examples, **settings)


def compile_training(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Of a Dynamo graph that suits the engine, and needs gradients."""
    with private.replacing_composites(spellings.TRAINING_COMPOSITES):
        return private.aot_autograd(
            fw_compiler=functools.partial(_Graph, {}, True),
            inference_compiler=functools.partial(_for_inference, {}, True),
            partition_fn=_split_directions,
            decompositions=spellings.TRAINING_DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
