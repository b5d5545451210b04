"""A convolution's geometry: its spellings, and the size arithmetic that graphs must trace."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from dilconv._ops.arguments import ArgumentError, integer, is_sequence, per_axis
from dilconv._runtime.library import native

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
# As the ops take it: stride, padding (lo and hi of each axis in turn), dilation, groups, and the
# padding rule: "explicit", "same", "causal", or "applied" for padding that the input already holds.
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int, str]


def applied(padding: Padding) -> Any:
    """Spells explicit padding that a layer has added itself. It still decides what is causal."""
    return "applied", padding


def _parse_padding(padding: Any, ndims: int) -> tuple[tuple[int, ...], str]:
    if isinstance(padding, str):
        rule = padding.lower()
        if rule not in ("valid", "same", "causal"):
            raise ArgumentError(f"padding must be 'valid', 'same' or 'causal', got {padding!r}")
        return (0, 0) * ndims, "explicit" if rule == "valid" else rule
    if not is_sequence(padding):
        return (integer("padding", padding),) * (2 * ndims), "explicit"
    flat: tuple[int, ...] = ()
    for entry in padding:
        if type(entry) is int:
            flat += (entry, entry)
        elif type(entry) is str and entry == "applied" and len(padding) == 2:
            return _parse_padding(padding[1], ndims)[0], "applied"
        elif not is_sequence(entry):
            flat += (integer("padding", entry),) * 2
        elif len(entry) == 2:
            flat += (integer("padding", entry[0]), integer("padding", entry[1]))
        else:
            raise ArgumentError(f"padding takes an integer or (lo, hi) per axis, got {padding}")
    if len(flat) == 2 * ndims:
        return flat, "explicit"
    if len(flat) != 2:
        raise ArgumentError(
            f"padding needs one entry, or one for each of {ndims} spatial axes, got {padding}"
        )
    return flat * ndims, "explicit"


def parse_geometry(ndims: int, stride: Any, padding: Any, dilation: Any, groups: Any) -> Geometry:
    """Checks the spelling only. It runs on every call, and the ops check the values once."""
    flat, rule = _parse_padding(padding, ndims)
    strides = per_axis("stride", stride, ndims)
    return strides, flat, per_axis("dilation", dilation, ndims), integer("groups", groups), rule


def _at_least_zero(count: Any) -> Any:
    """The tracer of torch.jit gives sizes as tensors, and would bake in a comparison."""
    return count.clamp(min=0) if isinstance(count, torch.Tensor) else torch.sym_max(count, 0)


def resolve_pads(
    geometry: Geometry, input_size: Sequence[int], kernel_size: Sequence[int]
) -> Pairs:
    """The cells added before and after each axis."""
    strides, flat, dilations, _, rule = geometry
    pads = []
    for axis, stride in enumerate(strides):
        reach = (kernel_size[axis] - 1) * dilations[axis]
        if rule == "explicit":
            pads.append((flat[2 * axis], flat[2 * axis + 1]))
        elif rule == "applied":
            pads.append((0, 0))
        elif rule == "causal" and axis == 0:
            pads.append((reach, 0))
        else:
            if stride > 1:  # the last window starts this far short of the input's last cell
                reach = _at_least_zero(reach - (input_size[axis] + stride - 1) % stride)
            pads.append((reach // 2, reach - reach // 2))
    return tuple(pads)


def output_size(
    geometry: Geometry,
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    output_padding: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """For valid arguments. With `output_padding`, of a transposed convolution."""
    strides, _, dilations, _, rule = geometry
    sizes = []
    for axis, (lo, hi) in enumerate(resolve_pads(geometry, input_size, kernel_size)):
        last, stride = input_size[axis] - 1, strides[axis]
        margin = lo + hi - (kernel_size[axis] - 1) * dilations[axis]
        if output_padding is not None:
            sizes.append(last * stride - margin + output_padding[axis] + 1)
        else:
            sizes.append((last if rule in ("same", "causal") else last + margin) // stride + 1)
    return tuple(sizes)


def _checked(geometry: Geometry, transposed: bool, output_padding: Sequence[int]) -> Any:
    """The native geometry, or None under Dynamo, which cannot trace it: there the ops check."""
    if torch.compiler.is_dynamo_compiling():
        return None
    return native.ConvGeometry(*geometry, transposed, output_padding)


@dataclasses.dataclass(frozen=True, init=False)
class ConvolutionDescriptor:
    """The validated, hashable geometry of a convolution.

    `strides`, `dilations` and `output_padding` become one integer per spatial axis. `padding`
    becomes "same", "causal" or one `(lo, hi)` pair per spatial axis.
    """

    ndims: int
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str | Pairs
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]

    def __init__(
        self,
        ndims: int = 2,
        *,
        strides: PerAxis = 1,
        dilations: PerAxis = 1,
        padding: Padding = 0,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
    ) -> None:
        ndims = integer("ndims", ndims)
        if not 1 <= ndims <= 3:
            raise ArgumentError(f"a convolution has 1, 2 or 3 spatial axes, got ndims={ndims}")
        strides, flat, dilations, groups, rule = parse_geometry(
            ndims, strides, padding, dilations, groups
        )
        if rule == "applied":
            raise ArgumentError(f"padding takes an integer or (lo, hi) per axis, got {padding}")
        extra = per_axis("output_padding", output_padding, ndims)
        _checked((strides, flat, dilations, groups, rule), bool(transposed), extra)
        pairs = tuple(zip(flat[::2], flat[1::2], strict=True))
        vars(self).update(
            ndims=ndims,
            strides=strides,
            dilations=dilations,
            padding=pairs if rule == "explicit" else rule,
            groups=groups,
            transposed=bool(transposed),
            output_padding=extra,
        )

    def _sizes(self, name: str, sizes: Any) -> tuple[int, ...]:
        symbolic = is_sequence(sizes) and any(isinstance(size, torch.SymInt) for size in sizes)
        return tuple(sizes) if symbolic else per_axis(name, sizes, self.ndims)

    def pads(self, input_size: PerAxis, kernel_size: PerAxis) -> Pairs:
        """The padding as one `(lo, hi)` pair per axis, for these spatial sizes."""
        return resolve_pads(
            parse_geometry(self.ndims, self.strides, self.padding, self.dilations, self.groups),
            self._sizes("input_size", input_size),
            self._sizes("kernel_size", kernel_size),
        )

    def output_size(self, input_size: PerAxis, kernel_size: PerAxis) -> tuple[int, ...]:
        """The output's spatial sizes. Raises when the kernel's span exceeds the padded input."""
        sizes = self._sizes("input_size", input_size)
        taps = self._sizes("kernel_size", kernel_size)
        geometry = parse_geometry(
            self.ndims, self.strides, self.padding, self.dilations, self.groups
        )
        checked = _checked(geometry, self.transposed, self.output_padding)
        if checked:
            return checked.output_size(sizes, taps)
        extra = self.output_padding if self.transposed else None
        return output_size(geometry, sizes, taps, extra)


ConvolutionDescriptor.__module__ = "dilconv"
