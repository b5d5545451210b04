"""A convolution's geometry: its spellings, its rules and its size arithmetic."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from dilconv._ops.arguments import (
    ArgumentError,
    integer,
    is_sequence,
    per_axis,
    require_at_least,
    require_below_limit,
)

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
# As the ops take it: stride, padding (lo and hi of each axis in turn), dilation, groups, and the
# padding rule, one of "explicit", "same" and "causal".
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int, str]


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
        elif rule == "causal" and axis == 0:
            pads.append((reach, 0))
        else:
            if stride > 1:  # the last window starts this far short of the input's last cell
                reach = torch.sym_max(reach - (input_size[axis] + stride - 1) % stride, 0)
            pads.append((reach // 2, reach - reach // 2))
    return tuple(pads)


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
        extra = per_axis("output_padding", output_padding, ndims)
        require_at_least("stride", tuple(strides), 1)
        require_at_least("dilation", tuple(dilations), 1)
        require_at_least("padding", tuple(flat), 0)
        require_below_limit("padding", tuple(flat))
        require_at_least("output_padding", extra, 0)
        if groups < 1:
            raise ArgumentError(f"groups must be at least 1, got {groups}")
        if transposed and rule != "explicit":
            raise ArgumentError(f"a transposed convolution pads by integers, got padding={rule!r}")
        if any(extra) and not transposed:
            raise ArgumentError(f"output_padding {extra} needs a transposed convolution")
        if any(e >= max(s, d) for e, s, d in zip(extra, strides, dilations, strict=True)):
            raise ArgumentError(
                f"output_padding {extra} must be smaller than either stride {strides} "
                f"or dilation {dilations}"
            )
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
        require_at_least("input size", sizes, 0)
        require_at_least("kernel size", taps, 1)
        axes = range(self.ndims)
        spans = tuple((taps[a] - 1) * self.dilations[a] + 1 for a in axes)
        require_below_limit(f"the span of kernel {taps} at dilation {self.dilations}", spans)
        added = [lo + hi for lo, hi in self.pads(sizes, taps)]
        if self.transposed:
            padded = tuple(
                (sizes[a] - 1) * self.strides[a] + spans[a] + self.output_padding[a] for a in axes
            )
            require_below_limit("the output size", padded)
            result = tuple(padded[a] - added[a] for a in axes)
            if any(size < 1 for size in result):
                raise ArgumentError(
                    f"padding {self.padding} leaves output size {result} for input size {sizes}: "
                    "it must be at least 1"
                )
            return result
        padded = tuple(sizes[a] + added[a] for a in axes)
        require_below_limit("the padded input size", padded)
        if isinstance(self.padding, str):
            return tuple((sizes[a] + self.strides[a] - 1) // self.strides[a] for a in axes)
        if any(spans[a] > padded[a] for a in axes):
            raise ArgumentError(
                f"kernel {taps} at dilation {self.dilations} spans {spans}, which must not exceed "
                f"the padded input size {padded}"
            )
        return tuple((padded[a] - spans[a]) // self.strides[a] + 1 for a in axes)


ConvolutionDescriptor.__module__ = "dilconv"
