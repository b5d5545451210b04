"""Which way an eager call takes to its kernel. csrc/torch/choice.cpp says whose kernel that is."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from dilconv._runtime import planning
from dilconv._runtime.options import options
from dilconv._runtime.private import (
    dispatch_mode_count,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_profiling,
    is_transformed,
)

OP = "op"  # through torch.ops.dilconv, which serves any call, and is what tools and graphs see
BOUND = "bound"  # to the same kernels by a handle, which costs a tiny layer far less: see bound.py
STOCK = "stock"  # to torch's own function, with torch's own backward pass: see stock.py

PLAIN = Tensor, torch.nn.Parameter


def of(input: Any, is_convolution: bool) -> str:
    """Graphs keep the op, since the options are read when a kernel runs, and so does `explain`."""
    if torch.compiler.is_compiling() or type(input) not in PLAIN or is_jit_tracing():
        return OP
    is_cpu = input.is_cpu
    benchmark = not is_cpu and input.is_cuda and bool(torch.backends.cudnn.benchmark)
    if (is_cpu, is_convolution, benchmark) in options._left_to_vendor:
        is_real = input.is_floating_point() and not input.is_meta
        return STOCK if is_real and not planning.recordings else OP
    if not is_cpu or is_transformed() or is_any_autocast_enabled():
        return OP
    is_watched = dispatch_mode_count() > 0 or is_profiling() or has_torch_function_unary(input)
    return OP if is_watched else BOUND


def binds_gradients(grad: Tensor) -> bool:
    """In a backward pass: whether nothing will differentiate, trace or map what it computes."""
    return (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and type(grad) is Tensor
        and not (
            is_transformed() or dispatch_mode_count() > 0 or is_profiling() or is_jit_tracing()
        )
        and not grad.is_meta
        and grad.is_floating_point()
        and grad.numel() > 0
    )
