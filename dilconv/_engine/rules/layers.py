"""Convolutions, pools and resizing, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from dilconv._engine.rules.table import Type, known, require_computed, require_floats, rule
from dilconv._engine.steps import Size, Value, convert, require, reshape, with_size
from dilconv._passes import nodes, resizing
from dilconv._runtime.library import native

_PADDING_RULES = ("explicit", "same", "causal")
_RESIZINGS = ("nearest", "linear", "cubic", "average", "nearest_exact")
# In the order of the step's inputs.
_CHAIN_TENSORS = (
    *("input", "weight", "bias", "side_input", "conv_scale", "input_scale", "input_shift"),
    *("input_centre", "input_slopes", "input_gains", "slope"),
)


def _convolution(kind: str, result: Type, given: dict[str, Any], sizes: Sequence[Size]) -> Value:
    """`given` has those of a chain's arguments that matter, and `sizes` follow the padding."""
    tensors, rank = [given.get(name) for name in _CHAIN_TENSORS], len(given["stride"])
    require_floats(*tensors)
    numbers = [
        *(given["groups"], given.get("transposed", 0), _PADDING_RULES.index(given["padding_rule"])),
        *(native.FUNCTIONS.index(given.get(n, "none")) for n in ("input_activation", "activation")),
        given.get("side_after_activation", 0),
        *(*given["stride"], *given["dilation"], *given.get("output_padding", [0] * rank)),
        *(given.get("causal") or ()),
    ]
    reals = given.get("input_slope", 0), given.get("negative_slope", 0)
    return Value(kind, *result, tensors, known(numbers), [*given["padding"], *sizes], reals)


@rule("conv_chain")
def _chain(result: Type, **given: Any) -> Value:
    return _convolution("convolve", result, given, ())


@rule("chain_weight_grad")
def _weight_grad(result: Type, grad_output: Value, **given: Any) -> Value:
    return _convolution("weight_grad", result, given | {"weight": grad_output}, result.shape)


@rule("conv_input_grad")
def _input_grad(result: Type, grad_output: Value, **given: Any) -> Value:
    """It is no chain only where the cells that no output reads vary with the input's size."""
    require(given["padding_rule"] == "explicit", "its padding varies")
    unread = [
        size + sum(given["padding"][2 * axis : 2 * axis + 2]) - 1
        - (grad_output.shape[axis + 2] - 1) * given["stride"][axis]
        - (given["weight"].shape[axis + 2] - 1) * given["dilation"][axis]
        for axis, size in enumerate(result.shape[2:])
    ]  # fmt: skip
    return _convolution("convolve", result, given | {"input": grad_output, "transposed": 1}, unread)


def _on_batch(kind: str, x: Value, rank: int, result: Type, *arguments: Any) -> Value:
    """A step that takes a batch, channels and `rank` spatial axes."""
    require_floats(x)
    batch = (1,) * (rank + 2 - x.rank)
    step = Value(
        kind, batch + result.shape, torch.float32, [reshape(x, (*batch, *x.shape))], *arguments
    )
    return reshape(step, result.shape)


@rule("max_pool", "avg_pool")
def _pool(input: Value, kernel_size: list[Any], result: Type, **given: Any) -> Value:
    counting = given.get("count_include_pad", False), given.get("divisor_override") or 0
    numbers = known(
        ["count_include_pad" in given, given["ceil_mode"], *counting, *given["dilation"]]
    )
    sizes = *kernel_size, *given["stride"], *given["padding"]
    return _on_batch("pool", input, len(kernel_size), result, numbers, sizes)


def _resized(
    x: Value, mode: str, result: Type, align_corners: bool, factors: Any, *more: int
) -> Value:
    reals, rank = [factor or 0 for factor in factors], len(factors)
    require(all(isinstance(real, int | float) for real in reals), "its factor varies")
    require_computed(x)
    numbers, wide = (_RESIZINGS.index(mode), align_corners, *more), convert(x, torch.float32)
    return _on_batch("resize", wide, rank, result, numbers, result.shape[-rank:], reals)


def _resizing_grad(x: Value, mode: str, result: Type, align_corners: bool, factors: Any) -> Value:
    """An axis at a time. Whole rows are summed first, which leaves few to sum along."""
    for axis in range(-len(factors), 0):
        own = [factor if a == axis else 0 for a, factor in enumerate(factors, -len(factors))]
        shape = with_size(x.shape, axis, result.shape[axis])
        x = _resized(x, mode, Type(shape, x.dtype), align_corners, own, True)
    return x


@rule("interpolate")
def _interpolate(input: Value, op: str, result: Type, is_gradient: bool, **given: Any) -> Value:
    factors = given["factors"] or [0] * (input.rank - 2)
    lower = _resizing_grad if is_gradient else _resized
    return lower(input, resizing.MODES[op], result, given["align_corners"], factors)


def _register_resizing(name: str, mode: str) -> None:
    @rule(name)
    def lower(result: Type, align_corners: bool = False, **given: Any) -> Value:
        factors = given.get("scale_factors") or [v for k, v in given.items() if "scales" in k]
        factors = nodes.per_axis(factors or 0, int(name[-2]))
        return _resized(next(iter(given.values())), mode, result, align_corners, factors)


for _name, _mode in resizing.MODES.items():
    _register_resizing(_name, _mode)
for _rank in (2, 3):
    _register_resizing(f"_adaptive_avg_pool{_rank}d", "average")

    @rule(f"_adaptive_avg_pool{_rank}d_backward")
    def _average_grad(grad_output: Value, result: Type, rank: int = _rank, **_: Any) -> Value:
        return _resizing_grad(grad_output, "average", result, False, [0] * rank)
