"""Convolutions, pools and resizing."""

from typing import Any

import torch

from dilconv._engine.rules.table import Type, known, require_floats, rule
from dilconv._engine.steps import Value, require, reshape
from dilconv._passes import nodes
from dilconv._runtime.library import native

_PADDING_RULES = ("explicit", "same", "causal")
_RESIZINGS = ("nearest", "linear", "cubic", "average", "nearest_exact")
# In the order of the step's inputs.
_CHAIN_TENSORS = (
    *("input", "weight", "bias", "side_input", "conv_scale", "input_scale", "input_shift"),
    *("input_centre", "input_slopes", "input_gains", "slope"),
)


@rule("conv_chain")
def _chain(result: Type, **given: Any) -> Value:
    tensors = [given[name] for name in _CHAIN_TENSORS]
    require_floats(*tensors)
    numbers = [
        *(given["groups"], given["transposed"], _PADDING_RULES.index(given["padding_rule"])),
        *(native.FUNCTIONS.index(given[name]) for name in ("input_activation", "activation")),
        given["side_after_activation"],
        *(
            n
            for name in ("stride", "dilation", "output_padding", "causal")
            for n in given[name] or ()
        ),
    ]
    reals = given["input_slope"], given["negative_slope"]
    return Value("convolve", *result, tensors, known(numbers), given["padding"], reals)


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


def _register_resizing(name: str, mode: str, rank: int) -> None:
    @rule(name)
    def lower(result: Type, align_corners: bool = False, **given: Any) -> Value:
        factors = given.get("scale_factors") or [v for k, v in given.items() if "scales" in k]
        reals = [factor or 0 for factor in nodes.per_axis(factors or 0, rank)]
        require(all(isinstance(real, int | float) for real in reals), "its factor varies")
        numbers, sizes = (_RESIZINGS.index(mode), align_corners), result.shape[-rank:]
        return _on_batch("resize", next(iter(given.values())), rank, result, numbers, sizes, reals)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_resizing(f"upsample_nearest{_rank}d", "nearest", _rank)
    _register_resizing(f"_upsample_nearest_exact{_rank}d", "nearest_exact", _rank)
    _register_resizing(f"upsample_{_linear}{_rank}d", "linear", _rank)
    _register_resizing(f"_adaptive_avg_pool{_rank}d", "average", _rank)
_register_resizing("upsample_bicubic2d", "cubic", 2)
