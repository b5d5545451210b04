"""Checks a stream at the short lengths where the model takes a path of its own."""

import bisect
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError
from dilconv._runtime.private import TorchDispatchMode, pytree
from dilconv._stream import layers
from dilconv._stream.blueprint import kept
from dilconv._stream.borrowing import borrowed, buffers_kept
from dilconv._stream.graph import defaults_of
from dilconv._stream.live import Stream
from dilconv._stream.survey import SHORTENING, Survey
from dilconv._stream.traced import Traced


def _inputs(
    examples: Sequence[Any], axes: Sequence[int | None], lengths: Sequence[int]
) -> list[Any]:
    """The examples, cut or repeated. Noise replaces one that is the same at every moment."""
    generator, remaining = torch.Generator().manual_seed(0), iter(lengths)
    inputs = []
    for x, axis in zip(examples, axes, strict=True):
        if axis is not None:
            x = x.detach().index_select(axis, torch.arange(next(remaining)) % x.shape[axis])
            if x.is_floating_point() and not x.diff(dim=axis).any():
                x = torch.randn(x.shape, generator=generator).to(x)
        inputs.append(x)
    return inputs


def _close(ours: Tensor, theirs: Any) -> bool:
    """Loosely: other cells give another result altogether, and rounding must not pass for one."""
    if not isinstance(theirs, Tensor) or ours.numel() != theirs.numel():
        return False
    if ours.is_complex():
        ours, theirs = (torch.view_as_real(x.resolve_conj()) for x in (ours, theirs))
    limit = max(1e-3, 8 * torch.finfo(ours.dtype).eps) if ours.is_floating_point() else 0
    ours, theirs = (x.double().flatten().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return bool((ours - theirs).norm() <= limit * theirs.norm())


class _SteadyNoise(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """Makes every draw a half."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def half(name: str, arguments: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.full(tuple(shape), 0.5, dtype=dtype)

        arguments = dict(zip(defaults_of(op), args, strict=False), **kwargs or {})
        draws = layers.noise(op.overloadpacket.__name__, arguments, half)
        return op(*args, **kwargs or {}) if draws is None else draws


def _agrees(blueprint: Traced, survey: Survey, point: int) -> bool | None:
    """False if only `flush` would be wrong, and None if the model refuses the length. Raises if
    wrong samples would go out before `flush`."""
    (model, examples, axes), lengths = survey.call, survey.lengths(point)
    inputs, live = _inputs(examples, axes, lengths), Stream(blueprint)
    noise = _SteadyNoise() if blueprint.has_noise else contextlib.nullcontext()
    try:
        with borrowed(model), buffers_kept(model), torch.random.fork_rng([]), noise:
            expected = pytree.tree_leaves(model(*(kept(x) for x in inputs)))
    except Exception:  # kernels check more than a run on shapes does
        return None
    early = pytree.tree_leaves(live(*inputs))
    if len(expected) != len(early):
        raise survey.branch_refusal(point)
    places = [i for i, leaf in enumerate(early) if isinstance(leaf, Tensor)]
    axis_of = {i: port.axis for i, port in zip(places, blueprint.outputs, strict=True)}
    if survey.has_other_arithmetic(point):
        if any(early[i].numel() for i in places):
            raise survey.branch_refusal(point)
        return False
    with contextlib.suppress(ArgumentError):
        late = pytree.tree_leaves(live.flush())
        if all(_close(torch.cat([early[i], late[i]], axis_of[i]), expected[i]) for i in places):
            return True
    for i in places:
        if early[i].numel() and not (
            early[i].dim() == expected[i].dim()
            and _close(early[i], expected[i][tuple(map(slice, early[i].shape))])
        ):
            raise survey.branch_refusal(point)
    return False


def shortest_signal(blueprint: Traced, survey: Survey) -> int:
    """How long a signal must be for its end to come out right."""
    exceptions = list(survey.exceptions(blueprint.lengths))
    if exceptions and blueprint.has_noise:
        blueprint = Traced(survey, steady_noise=True)
    wrong = [point for point in exceptions if _agrees(blueprint, survey, point) is False]
    if not wrong:
        return 0
    length = survey.lengths(max(wrong))[0]
    if length >= max(survey.example_lengths[0], blueprint.first_output()):
        raise survey.branch_refusal(max(wrong))

    def is_right(point: int) -> bool:
        return survey.takes(point) and bool(_agrees(blueprint, survey, point))

    points = range(max(wrong) + 1, max(wrong) + 2 + SHORTENING * length // survey.steps[0])
    return survey.lengths(points[0] + bisect.bisect(points, False, key=is_right))[0]
