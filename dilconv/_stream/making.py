"""`dilconv.stream`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dilconv._ops.arguments import ArgumentError, integer, is_sequence
from dilconv._stream.live import Stream, check_tensor
from dilconv._stream.short_signals import shortest_signal
from dilconv._stream.survey import Survey
from dilconv._stream.traced import Traced


def _time_axes(examples: Sequence[Any], dim: Any) -> list[int | None]:
    if not is_sequence(dim):
        dim = [dim if isinstance(x, Tensor) or len(examples) == 1 else None for x in examples]
    if len(dim) != len(examples):
        raise ArgumentError(
            f"dim must have one entry for each of {len(examples)} examples, got {dim}"
        )
    axes: list[int | None] = []
    for position, (example, axis) in enumerate(zip(examples, dim, strict=True)):
        if axis is not None or not isinstance(example, int | float | str | None):
            check_tensor(f"example {position}", example)
        if axis is not None:
            axis = integer("dim", axis)
            if not -example.dim() <= axis < example.dim() or example.numel() == 0:
                raise ArgumentError(
                    f"example {position} must have an axis {axis} and hold at least one sample, "
                    f"got shape {tuple(example.shape)}"
                )
            axis %= example.dim()
        axes.append(axis)
    if all(axis is None for axis in axes):
        raise ArgumentError("stream needs an example with a time axis")
    return axes


def stream(
    model: Callable[..., Any], *examples: Any, dim: int | Sequence[int | None] | None = -1
) -> Stream:
    """Makes an offline model take its input a chunk at a time, with the same results.

    `examples` are one whole input of the model, and `dim` is their time axis: one integer for all,
    or one entry each, with None for an input that has no time axis. The model is read once, in eval
    mode, and is not changed. If a layer cannot stream, the error names it and says why.
    """
    if not callable(model):
        raise TypeError(f"stream needs a model or function, got {type(model).__name__}")
    axes = _time_axes(examples, dim)
    survey = Survey(model, examples, axes)
    blueprint = Traced(survey)
    blueprint.model.shortest = shortest_signal(blueprint, survey)
    return Stream(blueprint)
