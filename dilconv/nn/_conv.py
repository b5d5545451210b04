"""Convolution layers.

Those named after a torch layer add no state to it, so changing `__class__` converts either way.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dilconv import functional
from dilconv._ops.arguments import is_sequence, per_axis, require_at_least
from dilconv._ops.conv import activations, eager
from dilconv._ops.descriptor import (
    ConvolutionDescriptor,
    Padding,
    PerAxis,
    applied,
    parse_geometry,
    resolve_pads,
)
from dilconv._runtime.private import ConvNd, ConvTransposeNd
from dilconv.nn._conv_padding import output_padding_for, pad_input
from dilconv.nn._dilations import Dilations, pick_dilation
from dilconv.nn._tools import KnownToTools


class _Geometry(Dilations, KnownToTools):
    """What a layer derives from torch's attributes. Libraries rewrite those, so nothing is kept."""

    kernel_size: Any
    stride: Any
    padding: Any
    groups: int
    transposed: bool
    output_padding: Any
    padding_mode: Any

    @property
    def descriptor(self) -> ConvolutionDescriptor:
        return ConvolutionDescriptor(
            self._ndims,
            strides=self.stride,
            dilations=self.dilation,
            padding=self.padding,
            groups=self.groups,
            transposed=self.transposed,
            output_padding=self.output_padding,
        )

    def _padded(self, input: Tensor, weight: Tensor) -> tuple[Tensor, Padding]:
        """The input with any non-zero padding applied, and the padding left to the kernel."""
        if self.padding_mode == "zeros":
            return input, self.padding
        ndims, padding = self._ndims, self.padding
        input = pad_input(input, weight, self.stride, padding, self.dilation, self.padding_mode)
        if isinstance(padding, str):  # a strided "same" follows the size, so take its least
            geometry = parse_geometry(ndims, self.stride, padding, self.dilation, 1)
            kernel_size = per_axis("kernel_size", self.kernel_size, ndims)
            padding = resolve_pads(geometry, [0] * ndims, kernel_size)
        return input, applied(padding)


def _kernel_size(kernel_size: PerAxis, ndims: int) -> tuple[int, ...]:
    taps = per_axis("kernel_size", kernel_size, ndims)
    require_at_least("kernel_size", taps, 1)
    return taps


def _stored_padding(padding: Padding, descriptor: ConvolutionDescriptor) -> Any:
    """Torch's own spelling, where it has one."""
    if isinstance(padding, str):
        return padding.lower()
    pairs: Any = descriptor.padding
    return tuple(lo for lo, _ in pairs) if all(lo == hi for lo, hi in pairs) else pairs


class _Conv(_Geometry, ConvNd):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis | None = None,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        dilations: PerAxis | None = None,
    ) -> None:
        ndims, dilation = self._ndims, pick_dilation(dilation, dilations)
        geometry = ConvolutionDescriptor(
            ndims, strides=stride, dilations=dilation, padding=padding, groups=groups
        )
        stored = _stored_padding(padding, geometry)
        if isinstance(stored, str):
            torch_takes_it = stored == "valid" or (stored == "same" and max(geometry.strides) == 1)
        else:
            torch_takes_it = not is_sequence(stored[0])
        ConvNd.__init__(
            self,
            in_channels,
            out_channels,
            _kernel_size(kernel_size, ndims),
            geometry.strides,
            stored if torch_takes_it else (0,) * ndims,
            geometry.dilations,
            False,
            geometry.output_padding,
            geometry.groups,
            bias,
            padding_mode.lower(),
            device,
            dtype,
        )
        self.padding = stored

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = self._padded(input, weight)
        stride, dilation, groups = self.stride, self.dilation, self.groups
        attributes = self._ndims, stride, padding, dilation, groups
        output = eager.convolve(input, weight, bias, eager.from_attributes, attributes)
        if output is not None:
            return output
        return type(self)._function(input, weight, bias, stride, padding, dilation, groups)


class _ConvTranspose(_Geometry, ConvTransposeNd):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis | None = None,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        dilations: PerAxis | None = None,
    ) -> None:
        geometry = ConvolutionDescriptor(
            self._ndims,
            strides=stride,
            dilations=pick_dilation(dilation, dilations),
            padding=padding,
            groups=groups,
            transposed=True,
            output_padding=output_padding,
        )
        ConvTransposeNd.__init__(
            self,
            in_channels,
            out_channels,
            _kernel_size(kernel_size, self._ndims),
            geometry.strides,
            _stored_padding(padding, geometry),
            geometry.dilations,
            True,
            geometry.output_padding,
            geometry.groups,
            bias,
            padding_mode.lower(),
            device,
            dtype,
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros' when transposed: {self.padding_mode!r}")
        weight, stride, padding, dilation = self.weight, self.stride, self.padding, self.dilation
        extra = self.output_padding
        if output_size is not None:
            extra = output_padding_for(output_size, input, weight, stride, padding, dilation, extra)
        bias, groups, convolve = self.bias, self.groups, type(self)._function
        attributes = self._ndims, stride, padding, dilation, groups, extra
        output = eager.convolve(input, weight, bias, eager.from_attributes, attributes)
        if output is not None:
            return output
        if output_size is None or not torch.jit.is_tracing():
            return convolve(input, weight, bias, stride, padding, extra, groups, dilation)
        # A trace would bake in the output padding, so it takes the most and then crops.
        extra = [step - 1 for step in self.descriptor.strides]
        output = convolve(input, weight, bias, stride, padding, extra, groups, dilation)
        for axis in range(-self._ndims, 0):
            output = output.narrow(axis, 0, output_size[axis])
        return output


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on dilconv's kernels, with `dilations` and more forms of `padding`."""

    _ndims, _function = 1, functional.conv1d


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on dilconv's kernels, with `dilations` and more forms of `padding`."""

    _ndims, _function = 2, functional.conv2d


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on dilconv's kernels, with `dilations` and more forms of `padding`."""

    _ndims, _function = 3, functional.conv3d


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on dilconv's kernels, with `dilations`."""

    _ndims, _function = 1, functional.conv_transpose1d


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on dilconv's kernels, with `dilations`."""

    _ndims, _function = 2, functional.conv_transpose2d


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on dilconv's kernels, with `dilations`."""

    _ndims, _function = 3, functional.conv_transpose3d


class _ConvBiasActivation(_Geometry, torch.nn.Module):
    """Not a `torch.nn.ConvNd`: tools that rewrite those would take it for a linear layer."""

    _plain: ClassVar[type[_Conv]]
    weight: Tensor
    bias: Tensor | None
    conv_scale: float | Tensor
    side_scale: float | Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis | None = None,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        dilations: PerAxis | None = None,
        activation: str | None = "relu",
        negative_slope: float = 0.01,
        conv_scale: float | Tensor = 1.0,
        side_scale: float | Tensor = 1.0,
    ) -> None:
        super().__init__()
        self.activation = activations.parse(activation)
        self.negative_slope = negative_slope
        dilation = pick_dilation(dilation, dilations)
        plain = self._plain(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )
        for name in (*ConvNd.__constants__, "transposed", "weight"):
            setattr(self, name, getattr(plain, name))
        self.register_parameter("bias", plain.bias)  # type: ignore[arg-type]
        for name, scale in (("conv_scale", conv_scale), ("side_scale", side_scale)):
            if isinstance(scale, Tensor) and not isinstance(scale, torch.nn.Parameter):
                self.register_buffer(name, scale.to(device))
            else:
                setattr(self, name, scale)

    def reset_parameters(self) -> None:
        ConvNd.reset_parameters(self)

    def extra_repr(self) -> str:
        return f"{ConvNd.extra_repr(self)}, activation={self.activation}"

    def forward(self, input: Tensor, side_input: Tensor | None = None) -> Tensor:
        weight = self.weight
        input, padding = self._padded(input, weight)
        return functional.conv_bias_activation(
            input,
            weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            activation=self.activation,
            negative_slope=self.negative_slope,
            side_input=side_input,
            conv_scale=self.conv_scale,
            side_scale=self.side_scale,
        )


class ConvBiasActivation1d(_ConvBiasActivation):
    """`functional.conv_bias_activation` as a layer with `Conv1d`'s parameters."""

    _ndims, _plain = 1, Conv1d


class ConvBiasActivation2d(_ConvBiasActivation):
    """`functional.conv_bias_activation` as a layer with `Conv2d`'s parameters."""

    _ndims, _plain = 2, Conv2d


class ConvBiasActivation3d(_ConvBiasActivation):
    """`functional.conv_bias_activation` as a layer with `Conv3d`'s parameters."""

    _ndims, _plain = 3, Conv3d
