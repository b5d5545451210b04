"""Pooling layers. Their only state beyond torch's is an average pool's `dilation`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from dilconv import functional
from dilconv._ops.descriptor import PerAxis
from dilconv._ops.window import eager
from dilconv._runtime.private import AvgPoolNd, MaxPoolNd
from dilconv.nn._dilations import Dilations, pick_dilation
from dilconv.nn._tools import KnownToTools


class _MaxPool(Dilations, KnownToTools, MaxPoolNd):
    _function: ClassVar[Callable[..., Any]]
    kernel_size: Any
    stride: Any
    padding: Any

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis | None = None,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        dilations: PerAxis | None = None,
    ) -> None:
        window: Any = kernel_size, stride, padding, pick_dilation(dilation, dilations)
        super().__init__(*window, return_indices, ceil_mode)  # type: ignore[call-arg]

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        name = "max_pool_with_indices" if self.return_indices else "max_pool"
        output = eager.pool(input, eager.from_attributes, (name, self._ndims, *window))
        if output is not None:
            return output
        return type(self)._function(input, *window, self.return_indices)


class MaxPool1d(_MaxPool, torch.nn.MaxPool1d):
    """`torch.nn.MaxPool1d`, with `dilations` and any padding."""

    _ndims, _function = 1, functional.max_pool1d


class MaxPool2d(_MaxPool, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, with `dilations` and any padding."""

    _ndims, _function = 2, functional.max_pool2d


class MaxPool3d(_MaxPool, torch.nn.MaxPool3d):
    """`torch.nn.MaxPool3d`, with `dilations` and any padding."""

    _ndims, _function = 3, functional.max_pool3d


class _AvgPool(Dilations, KnownToTools, AvgPoolNd):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: PerAxis | None = None,
        dilations: PerAxis | None = None,
    ) -> None:
        if self._ndims == 1 and divisor_override is not None:
            raise TypeError(f"AvgPool1d takes no divisor_override, got {divisor_override}")
        divisor = () if self._ndims == 1 else (divisor_override,)
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad, *divisor)
        self.dilation = pick_dilation(dilation, dilations)

    def forward(self, input: Tensor) -> Tensor:
        ndims, dilation = self._ndims, self.dilation
        window = self.kernel_size, self.stride, self.padding
        divisor = None if ndims == 1 else self.divisor_override
        counting: Any = self.ceil_mode, self.count_include_pad, divisor
        attributes = "avg_pool", ndims, *window, dilation, *counting
        output = eager.pool(input, eager.from_attributes, attributes)
        if output is not None:
            return output
        return type(self)._function(input, *window, *counting[: ndims + 1], dilation=dilation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}"


class AvgPool1d(_AvgPool, torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d`, with `dilation` or `dilations` and any padding."""

    _ndims, _function = 1, functional.avg_pool1d


class AvgPool2d(_AvgPool, torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d`, with `dilation` or `dilations` and any padding."""

    _ndims, _function = 2, functional.avg_pool2d


class AvgPool3d(_AvgPool, torch.nn.AvgPool3d):
    """`torch.nn.AvgPool3d`, with `dilation` or `dilations` and any padding."""

    _ndims, _function = 3, functional.avg_pool3d
