"""Checks a stream by its values, at lengths where the model takes a path of its own."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dilconv._stream.borrowing import borrowed, buffers_kept
from dilconv._stream.graph import NotStreamable
from dilconv._stream.live import Stream
from dilconv._stream.survey import SHORTENING, Survey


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
        inputs.append(x.detach().clone() if isinstance(x, Tensor) else x)
    return inputs


def _close(ours: Tensor, theirs: Any) -> bool:
    """Loosely: another path gives another result altogether, and rounding must not pass for one."""
    if not isinstance(theirs, Tensor) or ours.numel() != theirs.numel():
        return False
    limit = max(1e-3, 8 * torch.finfo(ours.dtype).eps) if ours.is_floating_point() else 0
    ours, theirs = (x.double().flatten().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return bool((ours - theirs).norm() <= limit * theirs.norm())


def _agrees(live: Stream, survey: Survey, point: int) -> bool:
    """False if only `flush` would be wrong. Raises if wrong samples would go out before it."""
    (model, examples, axes), lengths = survey.call, survey.lengths(point)
    inputs, copy, blueprint = _inputs(examples, axes, lengths), live.clone(), live._blueprint
    early = pytree.tree_leaves(copy(*inputs))
    with borrowed(model), buffers_kept(model), torch.random.fork_rng([]):
        expected = pytree.tree_leaves(model(*inputs))
    if len(expected) != len(early):
        raise _refusal(lengths[0])
    places = [i for i, leaf in enumerate(early) if isinstance(leaf, Tensor)]
    axis_of = {i: port.axis for i, port in zip(places, blueprint.outputs, strict=True)}
    if not blueprint.mismatch(lengths):
        late = pytree.tree_leaves(copy.flush())
        if all(_close(torch.cat([early[i], late[i]], axis_of[i]), expected[i]) for i in places):
            return True
    for i in places:
        if early[i].numel() and not (
            early[i].dim() == expected[i].dim()
            and _close(early[i], expected[i][tuple(map(slice, early[i].shape))])
        ):
            raise _refusal(lengths[0])
    return False


def _refusal(length: int) -> NotStreamable:
    return NotStreamable(
        f"cannot stream the model: on {length} samples it computes something else than on a long "
        "input, and a stream cannot know the length in advance"
    )


def shortest_signal(live: Stream, survey: Survey) -> int:
    """How long a signal must be for its end to come out right."""
    wrong = [point for point in survey.exceptions() if not _agrees(live, survey, point)]
    if not wrong:
        return 0
    length = survey.lengths(max(wrong))[0]
    if length >= max(survey.example_lengths[0], live._blueprint.first_output()):
        raise _refusal(length)

    def is_right(point: int) -> bool:
        return survey.takes(point) and _agrees(live, survey, point)

    points = range(max(wrong) + 1, max(wrong) + 2 + SHORTENING * length // survey.steps[0])
    return survey.lengths(points[0] + bisect.bisect(points, False, key=is_right))[0]
