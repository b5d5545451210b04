"""A batch norm in eval mode as a scale and a shift."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from dilconv._ops.dispatch import wants_gradient


def scale_and_shift(weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """`norm(y + bias)` as `scale * y + shift`, in at least float32."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    scale = norm.running_var.to(wide).sub(-norm.eps).rsqrt()
    gain, offset, mean = norm.weight, norm.bias, norm.running_mean.to(wide)
    if gain is not None:
        scale = scale * gain
    if bias is not None:
        mean = mean - bias
    if offset is None:
        return scale, -mean * scale
    return scale, torch.addcmul(offset, mean, scale, value=-1)


def _is_plain_memory(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


class _Snapshot:
    """Some tensors' bytes. Version counters would miss a write through `.data`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._facts = []
        for tensor in tensors:
            memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            self._facts.append((tensor, tensor.data_ptr(), memory, memory.raw))

    def matches(self, tensors: list[Tensor]) -> bool:
        for tensor, (known, address, memory, saved) in zip(tensors, self._facts, strict=False):
            if tensor is not known or tensor.data_ptr() != address or memory.raw != saved:
                return False
        return len(tensors) == len(self._facts)


class RememberedScaleAndShift:
    """`scale_and_shift`, kept between calls: its tiny ops cost as much as a small layer."""

    def __init__(self) -> None:
        self._last: tuple[Any, _Snapshot, tuple[Tensor, Tensor]] | None = None

    def __call__(self, weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        sources = bias, *norm._parameters.values(), *norm._buffers.values()
        tensors = [tensor for tensor in sources if tensor is not None]
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or wants_gradient(tensors):
            return scale_and_shift(weight, bias, norm)
        settings, last = (weight.dtype, norm.eps), self._last
        if last is not None and last[0] == settings and last[1].matches(tensors):
            return last[2]
        with torch.inference_mode(False), torch.no_grad():  # a later call may need gradients
            result = scale_and_shift(weight, bias, norm)
        if all(map(_is_plain_memory, (*tensors, *result))):
            self._last = settings, _Snapshot(tensors), result
        return result
