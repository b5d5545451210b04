"""The ops' real kernels: look up a plan, allocate, run."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import SIZE_LIMIT
from dilconv._ops.conv import activations, problems, vendor
from dilconv._ops.conv.problems import FLOATS, Problem, accumulator, dtype_name
from dilconv._ops.layout import dense_strides
from dilconv._runtime import planning as _planning
from dilconv._runtime.planning import Choice, Plan

# Positions among a native plan's buffers, after input, weight and output.
_BIAS, _SIDE, _CONV_SCALE, _SIDE_SCALE, _PREACTIVATION = range(3, 8)
_NO_KERNEL = "none"  # the algorithm reported for empty tensors

cache: _planning.PlanCache[Any] = _planning.PlanCache()


def _key(op: object, args: Sequence[Any]) -> tuple:
    parts = [op, _planning.conditions(args[0].device)]
    for arg in args:
        if type(arg) is list:
            parts.append(tuple(arg))
        elif isinstance(arg, Tensor):
            parts.append((arg.shape, arg.stride(), arg.dtype, arg.device, arg.layout))
        else:
            parts.append(arg)
    return tuple(parts)


def _native_strides(tensor: Tensor | None) -> list[int]:
    # Only an axis of size 1 can have a stride past the limit.
    return [] if tensor is None else [stride % SIZE_LIMIT for stride in tensor.stride()]


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address:  # sharded training frees a parameter's storage between uses
        raise RuntimeError(f"a tensor has shape {tuple(tensor.shape)} but its storage was freed")
    return address


def _laid_out(tensor: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One of PyTorch's results with the strides and dtype that the fake kernel promised."""
    if tensor.stride() == strides and tensor.dtype == dtype and not tensor.storage_offset():
        return tensor
    return _planning.allocate(tensor.shape, strides, dtype, tensor.device).copy_(tensor)


class Launch:
    """Everything about a convolution call that its key determines."""

    def __init__(self, problem: Problem, slots: Sequence[int | None], args: Sequence[Any]) -> None:
        """`slots` gives, for each buffer of a native plan, its position in `args`."""
        self.problem = problem
        self.device = problem.device
        self.written = problem.written
        self.strides = dense_strides(problem.result_shape, problem.result_order)
        self.allocation = problem.result_shape, self.strides, problem.dtype, problem.device
        epilogue = problem.epilogue
        self.keeps_preactivation = epilogue is not None and epilogue.keeps_preactivation
        self.sources = [
            (buffer, position)
            for buffer, position in enumerate(slots)
            if position is not None and args[position] is not None
            if buffer != _SIDE or (epilogue and epilogue.reads_side)
        ]
        self.is_empty = any(0 in shape for shape in problem.shapes)
        # Those buffers that the kernels cannot read as they are.
        self.converted = {
            buffer
            for buffer, position in self.sources
            if not self.is_empty and self._convert(buffer, args[position]) is not args[position]
        }
        self.choice = self._choose(args)

    def _convert(self, buffer: int, tensor: Tensor) -> Tensor:
        if buffer in (_BIAS, _CONV_SCALE, _SIDE_SCALE):
            tensor = tensor.to(self.device, accumulator(self.problem.dtype))
            if buffer == _CONV_SCALE and tensor.dim() == 0:
                tensor = tensor.expand(self.problem.output_shape[1])
            return tensor.contiguous()
        has_split_quads = self.problem.vect_c and buffer != 1 and tensor.stride(-1) != 1
        return tensor.contiguous() if has_split_quads else tensor

    def _choose(self, args: Sequence[Any]) -> Choice:
        problem, epilogue = self.problem, self.problem.epilogue
        if self.is_empty:
            return Choice(problem.pass_name, str(problem), _NO_KERNEL)
        # A result too large for memory fails here, before any time goes into planning it.
        _planning.allocate(*self.allocation)

        def planner(library: ModuleType, settings: Any) -> list[Plan]:
            strides: dict[int, Sequence[int]] = {self.written: self.strides, _SIDE: ()}
            for buffer, position in self.sources:
                strides[buffer] = _native_strides(self._convert(buffer, args[position]))
            groups = problem.descriptor.groups
            channels = problem.weight_shape[1], problem.weight_shape[0] // groups
            finish: tuple = ()
            if epilogue:
                scales = epilogue.conv_scale, epilogue.side_scale
                finish = epilogue.activation, epilogue.negative_slope, *scales
            return library.plan_conv(
                settings,
                problem.pass_name,
                dtype_name(problem.dtype),
                problem.input_shape[0],
                groups,
                *channels,
                problem.axes,
                *(strides[buffer] for buffer in (0, 1, 2, _SIDE)),
                *finish,
            )

        return _planning.choose(
            problem.pass_name,
            str(problem),
            self.device,
            planner if epilogue or problem.dtype in FLOATS else None,
            vendor="first" if vendor.comes_first(problem) else "last",
            forcible=True,
            trial=lambda plan: self.run(plan, args)[0],
        )

    def run(self, plan: Plan | None, args: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """Returns the result and, if it is kept, the activation's argument."""
        if plan is None:
            return self._run_without_plan(args)
        addresses = [0] * 8
        copies = []  # keeps them alive
        for buffer, position in self.sources:
            tensor = args[position]
            if buffer in self.converted:
                tensor = self._convert(buffer, tensor)
                copies.append(tensor)
            addresses[buffer] = _address(tensor)
        result = _planning.allocate(*self.allocation)
        addresses[self.written] = result.data_ptr()
        preactivation = None
        if self.keeps_preactivation:
            preactivation = _planning.allocate(*self.allocation)
            addresses[_PREACTIVATION] = preactivation.data_ptr()
        _planning.run(plan, self.device, tuple(addresses))
        return result, preactivation

    def _run_without_plan(self, args: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            zeros = _planning.allocate(*self.allocation).zero_()
            return zeros, zeros.clone() if self.keeps_preactivation else None
        operands: list[Tensor | None] = [None] * _PREACTIVATION
        for buffer, position in self.sources:
            operands[buffer] = args[position]
        result, kept = vendor.compute(self.problem, operands)
        layout = self.strides, self.problem.dtype
        return _laid_out(result, *layout), kept if kept is None else _laid_out(kept, *layout)


def conv_kernel(
    describe: Callable[..., Problem], slots: Sequence[int | None], *, fused: bool = False
) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        key = _key(kernel, args)
        launch = cache.get(key)
        if launch is None:
            launch = Launch(describe(*args), slots, args)
            if _planning.may_remember(launch.device):
                cache.put(key, launch)
        _planning.record(launch.choice)
        result, preactivation = launch.run(launch.choice.plan, args)
        if not fused:
            return result
        return result, result.new_empty(0) if preactivation is None else preactivation

    return kernel


def _plan_epilogue_grad(
    grad: Tensor, saved: Tensor | None, activation: str, negative_slope: float
) -> tuple[Choice, tuple[int, ...]]:
    order = problems.describe_epilogue_grad(grad, saved, activation)
    strides = dense_strides(grad.shape, order)
    dtype = dtype_name(grad.dtype)
    problem = f"{dtype} {'x'.join(map(str, grad.shape))} {activation}"
    if grad.numel() == 0:
        return Choice("epilogue_grad", problem, _NO_KERNEL), strides

    def planner(library: ModuleType, settings: Any) -> list[Plan]:
        layouts = _native_strides(grad), _native_strides(saved), () if saved is None else strides
        return library.plan_epilogue_grad(
            settings, dtype, grad.shape, *layouts, activation, negative_slope
        )

    native = planner if grad.dtype in FLOATS else None
    return _planning.choose("epilogue_grad", problem, grad.device, native), strides


def epilogue_grad(
    grad: Tensor, saved: Tensor | None, activation: str, negative_slope: float, bias_grad: bool
) -> tuple[Tensor, Tensor]:
    args = grad, saved, activation, negative_slope
    key = _key(epilogue_grad, args)
    entry = cache.get(key)
    if entry is None:
        entry = _plan_epilogue_grad(*args)
        cache.put(key, entry)
    choice, strides = entry
    _planning.record(choice)
    wide, device = accumulator(grad.dtype), grad.device
    result, sums = grad.new_empty(0), grad.new_empty(0, dtype=wide)
    if choice.plan is None:
        if saved is not None:
            grad = activations.GRADIENTS[activation](grad, saved, negative_slope)
            result = _laid_out(grad, strides, grad.dtype)
        return result, grad.sum([0, *range(2, grad.dim())], dtype=wide) if bias_grad else sums
    if saved is not None:
        result = _planning.allocate(grad.shape, strides, grad.dtype, device)
    if bias_grad:
        sums = _planning.allocate(grad.shape[1:2], (1,), wide, device)
    if saved is not None or bias_grad:
        saved_address = 0 if saved is None else _address(saved)
        addresses = _address(grad), saved_address, result.data_ptr(), sums.data_ptr()
        _planning.run(choice.plan, device, addresses)
    return result, sums
