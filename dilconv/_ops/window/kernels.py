"""The real kernels of the window and scan ops: they plan once per problem, allocate and run."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops.window import problems, vendor
from dilconv._ops.window.geometry import Axis, Sizes, result_shape
from dilconv._ops.window.problems import Reduction, dtype_name, memory_order, result_strides
from dilconv._runtime import planning as _planning

_NATIVE_DTYPES = (*problems.FLOATS, *problems.INTEGERS, torch.bool)
_BOOLEAN_REDUCERS = {"and": "min", "or": "max"}
_NO_TALLY = (0, 0, 1, 1, 1)


class _Job(NamedTuple):
    """All that a repeated call needs."""

    choice: _planning.Choice | None  # None when a tensor is empty
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # The layout that the plan works in, which differs from the result's only for odd indices.
    memory_format: torch.memory_format
    plan_strides: tuple[int, ...]
    fallback: Callable[..., Sequence[Tensor]]  # takes the op's tensors


_jobs: _planning.PlanCache[_Job] = _planning.PlanCache()


def _job_for(op: str, prepare: Callable[[], _Job], tensor: Tensor, args: Sequence[Any]) -> _Job:
    device = tensor.device
    key: Hashable = (
        (op, tensor.shape, tensor.stride(), tensor.dtype, device, _planning.conditions(device)),
        *[tuple(arg) if type(arg) is list else arg for arg in args],
    )
    job = _jobs.get(key)
    if job is None:
        job = prepare()
        _jobs.put(key, job)
    if job.choice:
        _planning.record(job.choice)
    return job


def _new_job(
    op: str,
    details: str,
    tensor: Tensor,
    shape: Sizes,
    layouts: tuple[bool, bool],
    planner: _planning.Planner,
    fallback: Callable[..., Sequence[Tensor]],
    *,
    stock: bool = False,
) -> _Job:
    """`layouts` says whether the result, and the plan's buffers, are channels-last."""
    choice = None
    if tensor.numel() > 0 and 0 not in shape:
        sizes = "x".join(map(str, tensor.shape)) or "scalar"
        layout = " channels-last" if layouts[0] else ""
        choice = _planning.choose(
            op,
            f"{dtype_name(tensor.dtype)} {sizes}{layout} {details}",
            tensor.device,
            planner if tensor.dtype in _NATIVE_DTYPES else None,
            vendor=None if stock else "last",
        )
    memory_format = problems.memory_format(len(shape), layouts[1])
    strides, plan_strides = (result_strides(shape, layout) for layout in layouts)
    return _Job(choice, tuple(shape), strides, memory_format, plan_strides, fallback)


def _restrided(job: _Job, result: Tensor) -> Tensor:
    if result.stride() == job.strides and result.storage_offset() == 0:
        return result
    return _planning.allocate(job.shape, job.strides, result.dtype, result.device).copy_(result)


def _describe(axes: Sequence[Axis]) -> str:
    fields = {"k": "taps", "s": "stride", "d": "dilation", "b": "base", "p": "pad"}
    return " ".join(
        letter + "x".join(str(getattr(axis, field)) for axis in axes)
        for letter, field in fields.items()
        if any(getattr(axis, field) != Axis._field_defaults[field] for axis in axes)
    )


def _collapse(axes: Sequence[Axis], tags: Sequence[Any]) -> tuple[list[Axis], list[Any]]:
    """Merges neighbours that are not windowed and have equal tags, and drops those of size 1."""
    merged: list[Axis] = []
    kept: list[Any] = []
    for axis, tag in zip(axes, tags, strict=True):
        if axis.is_identity and axis.input == 1:
            continue
        if axis.is_identity and merged and merged[-1].is_identity and kept[-1] == tag:
            size = merged[-1].input * axis.input
            merged[-1] = Axis(size, size)
        else:
            merged.append(axis)
            kept.append(tag)
    return merged, kept


def _plans_channels_last(channels_last: bool, ndim: int, indexed_axes: int) -> bool:
    """Native indices count through adjacent axes, which in channels-last means all of space."""
    return channels_last and indexed_axes == ndim - 2


def _prepare_reduction(
    op: str, problem: Reduction, operand: Tensor, stock: Callable[[Tensor], Any] | None
) -> _Job:
    ndim, axes, average = operand.dim(), problem.axes, problem.average
    leading = [Axis(size, size) for size in operand.shape[: ndim - len(axes)]]
    channels_last, indexing = problem.channels_last, None
    if problem.with_indices:
        channels_last = _plans_channels_last(channels_last, ndim, len(axes))
        indexing = operand.shape[1] if channels_last else 1, math.prod(a.input for a in axes)
    tallies = [_NO_TALLY] * len(axes)
    if average:
        tallies = [(-a.pad, a.stride, a.dilation, a.taps, a.input) for a in average.counted]
    tags = [(False, _NO_TALLY)] * len(leading) + [(problem.with_indices, t) for t in tallies]
    order = memory_order(ndim, channels_last)
    merged, tags = _collapse([(leading + axes)[a] for a in order], [tags[a] for a in order])
    reducer = problem.reducer
    if operand.dtype == torch.bool:
        reducer = _BOOLEAN_REDUCERS.get(reducer, reducer)

    def planner(library: Any, settings: Any) -> list[_planning.Plan]:
        return library.plan_window(
            settings,
            dtype_name(operand.dtype),
            reducer,
            merged or [Axis(1, 1)],
            indexing,
            average.side if average else "nothing",
            average.factor if average else 1,
            [tally for _, tally in tags] or [_NO_TALLY],
        )

    def fallback(operand: Tensor, init: Tensor | None) -> Sequence[Tensor]:
        return stock(operand) if stock else vendor.reduce(problem, operand, init)

    details = f"{'mean' if average else problem.reducer} {_describe(axes)}".rstrip()
    shape, layouts = result_shape(operand.shape, axes), (problem.channels_last, channels_last)
    return _new_job(op, details, operand, shape, layouts, planner, fallback, stock=bool(stock))


def reduce(
    op: str,
    describe: Callable[..., Reduction],
    operand: Tensor,
    init: Tensor | None,
    args: Sequence[Any],
) -> Any:
    """Runs the problem `describe(operand, *args)`. An op with indices has that in its name."""

    def prepare() -> _Job:
        problem = describe(operand, *args)
        is_pool = op in ("max_pool", "max_pool_with_indices", "avg_pool")
        stock = vendor.stock_pool(problem, operand, *args[4:]) if is_pool else None
        return _prepare_reduction(op, problem, operand, stock)

    job = _job_for(op, prepare, operand, args)
    with_indices, device = op.endswith("_with_indices"), operand.device
    if job.choice and job.choice.plan:
        operand = operand.contiguous(memory_format=job.memory_format)
        results: Sequence[Tensor] = [
            _planning.allocate(job.shape, job.plan_strides, dtype, device)
            for dtype in ((operand.dtype, torch.int64) if with_indices else (operand.dtype,))
        ]
        addresses = (
            operand.data_ptr(),
            results[0].data_ptr(),
            0 if init is None else init.data_ptr(),
            results[1].data_ptr() if with_indices else 0,
        )
        _planning.run(job.choice.plan, device, addresses)
    else:
        results = job.fallback(operand, init)
    if with_indices:
        return _restrided(job, results[0]), _restrided(job, results[1])
    return _restrided(job, results[0])


def integer_average(input: Tensor, args: Sequence[Any]) -> Tensor:
    """Native sums, divided toward zero as in torch."""
    problem = problems.avg_pool(input, *args)
    assert problem.average
    sums = reduce("avg_pool", lambda *_: problem._replace(average=None), input, None, args)
    return sums.div_(vendor.divisors(problem.average, input.device), rounding_mode="trunc")


def scatter(values: Tensor, indices: Tensor, input_size: Sizes, *window: Sizes) -> Tensor:
    def prepare() -> _Job:
        axes = problems.window_scatter(values, indices, input_size, *window)
        leading = values.shape[: values.dim() - len(axes)]
        preferred = problems.prefers_channels_last(indices)
        channels_last = _plans_channels_last(preferred, values.dim(), len(axes))
        batch, channels = leading if channels_last else (math.prod(leading), 1)
        merged = _collapse(axes, [None] * len(axes))[0] or [Axis(1, 1)]
        dtype, shape = dtype_name(values.dtype), (*leading, *input_size)
        return _new_job(
            "window_scatter",
            _describe(axes),
            values,
            shape,
            (preferred, channels_last),
            lambda library, settings: library.plan_scatter(
                settings, dtype, batch, channels, merged
            ),
            lambda *tensors: [vendor.scatter(input_size, *tensors)],
        )

    described = indices.shape, indices.stride(), indices.dtype, indices.device
    job = _job_for("window_scatter", prepare, values, (described, input_size, *window))
    if not job.choice:
        return _planning.allocate(job.shape, job.strides, values.dtype, values.device).zero_()
    return _run_pair(job, values, indices, (0, 1, 2))


def _run_pair(job: _Job, first: Tensor, second: Tensor | None, slots: Sequence[int]) -> Tensor:
    """`slots` lists the plan's buffers: 0 and 1 for the two inputs, and 2 for the result."""
    assert job.choice
    if not job.choice.plan:
        return _restrided(job, job.fallback(first, second)[0])
    tensors = [
        t if t is None else t.contiguous(memory_format=job.memory_format) for t in (first, second)
    ]
    result = _planning.allocate(job.shape, job.plan_strides, first.dtype, first.device)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, result)]
    _planning.run(job.choice.plan, first.device, tuple([addresses[slot] for slot in slots]))
    return _restrided(job, result)


def scan(
    kind: str, terms: Tensor, factors: Tensor | None, dim: int, exclusive: bool, reverse: bool
) -> Tensor:
    """Its arguments are valid, and `dim` is not negative."""
    op = "scan" if factors is None else "linear_recurrence"

    def prepare() -> _Job:
        channels_last, shape = problems.prefers_channels_last(terms), terms.shape
        order = memory_order(terms.dim(), channels_last)
        sizes, at = ([shape[a] for a in order], order.index(dim)) if order else ([1], 0)
        lines = math.prod(sizes[:at]), sizes[at], math.prod(sizes[at + 1 :])
        dtype = dtype_name(terms.dtype)
        return _new_job(
            op,
            f"{kind} dim {dim}" + " exclusive" * exclusive + " reverse" * reverse,
            terms,
            shape,
            (channels_last, channels_last),
            lambda library, settings: library.plan_scan(
                settings, dtype, kind, *lines, exclusive, reverse
            ),
            lambda *tensors: [vendor.scan(kind, dim, exclusive, reverse, *tensors)],
        )

    job = _job_for(op, prepare, terms, (kind, dim, exclusive, reverse))
    if not job.choice:
        return _planning.allocate(job.shape, job.strides, terms.dtype, terms.device)
    return _run_pair(job, terms, factors, (0, 2, 1))
