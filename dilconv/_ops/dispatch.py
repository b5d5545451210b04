"""Registers ops with torch's dispatcher. The only module that uses its private interfaces.

Derivatives sit in each op's Autograd kernel, where those of torch's own ops do. A raw op is then
right under every transform, and tracers need no special knowledge of it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import handle_torch_function, has_torch_function

Op = torch._ops.OpOverload
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_library = torch.library.Library("dilconv", "FRAGMENT")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def overridable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets `__torch_function__` see a call whole, which makes it one node under torch.fx."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        values = (*args, *kwargs.values())
        if has_torch_function(values):
            return handle_torch_function(wrapper, values, *args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def _hide_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` without its import of Dynamo, which takes seconds."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Op:
    """Defines `torch.ops.dilconv.<name>` on every device. Tensors lead the schema's arguments."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, _hide_from_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"dilconv::{name}", fake, lib=_library)
    return getattr(torch.ops.dilconv, name).default


def wants_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _lower_for_onnx(op: Op, *args: Any) -> Any:
    from dilconv._rewrite import onnx  # which imports the modules that import this one

    return onnx.lower(op, *args)


def call(op: Op, *args: Any) -> Any:
    """`op(*args)`, skipping the cost of the Autograd kernel when nothing can need a derivative."""
    if torch.jit.is_tracing() and _is_exporting_onnx():  # that tracer sits above every kernel
        return _lower_for_onnx(op, *args)
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or wants_gradient(args)
    ):
        return op(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def _is_awaited(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # a leaf that autograd.grad asks for, or a call outside the engine
        return True


def _wanted(ctx: Any) -> Sequence[bool]:
    """`needs_input_grad`, less the inputs that this run of autograd was not asked about."""
    if torch.compiler.is_compiling():
        return ctx.needs_input_grad
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _is_awaited(next(nodes)) for needed in ctx.needs_input_grad]


def register_derivatives(
    op: Op,
    save: Callable[..., None],
    backward: Callable[..., Sequence[Tensor | None]],
    tangent: Callable[..., Any],
    *,
    around: Callable[..., Any] | None = None,
) -> None:
    """Makes `op` differentiable, to any order and in both modes, by an `autograd.Function`.

    save(ctx, output, *args): calls `ctx.save_for_backward` and `ctx.save_for_forward`.
    backward(ctx, saved, wanted, *grads): the gradients of the leading arguments.
    tangent(ctx, saved, *tangents): the output's tangent, given one entry per argument.
    around(apply, *args): stands in for `apply(*args)`, to adjust what the Function computes.

    A gradient or tangent that is zero arrives as None.
    """

    def forward(ctx: Any, *args_and_modes: Any) -> Any:
        *args, (grad_mode, forward_mode) = args_and_modes
        # A Function turns both modes off, but enclosing torch.func transforms still need them.
        with (
            torch.set_grad_enabled(grad_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            output = op(*args)
        ctx.set_materialize_grads(False)
        save(ctx, output, *args)
        return output

    def vjp(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results: Sequence[Tensor | None] = ()
        if any(grad is not None for grad in grads):
            results = backward(ctx, ctx.saved_tensors, _wanted(ctx), *grads)
        return (*results, *[None] * (len(ctx.needs_input_grad) - len(results)))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # With forward mode left off, an enclosing jvp would silently see a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            saved = [t if t is None else torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors]
            return tangent(ctx, saved, *tangents[:-1])

    name = op.name().partition("::")[2]
    title = f"Dilconv{name.title().replace('_', '')}"
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(vjp),
        "jvp": staticmethod(jvp),
    }
    function: Any = type(title, (torch.autograd.Function,), dict(methods))
    # A Function would hand the call back to torch.func, which has already dispatched it here.
    single_level: Any = type(title, (_SingleLevelFunction,), dict(methods))

    def apply(*args: Any) -> Any:
        modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        if not torch._C._are_functorch_transforms_active():
            return function.apply(*args, modes)
        with enable_single_level_autograd_function():
            return single_level.apply(*args, modes)

    def kernel(*args: Any) -> Any:
        if _is_exporting_onnx():
            return _lower_for_onnx(op, *args)
        return around(apply, *args) if around else apply(*args)

    _library.impl(name, _hide_from_dynamo(kernel), "Autograd")


def register_vmap(op: Op, rule: Callable[..., Any]) -> None:
    torch.library.register_vmap(op, rule, lib=_library)


def register_autocast(op: Op, count: int) -> None:
    """Casts the first `count` arguments to autocast's dtype, unless the first is not a float."""

    def register(device_type: str) -> None:
        key = f"Autocast{device_type.upper()}"
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

        def cast(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
                return tensor
            return tensor.to(torch.get_autocast_dtype(device_type))

        def kernel(*args: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(keys):
                if not args[0].is_floating_point():
                    return op(*args)
                return op(*map(cast, args[:count]), *args[count:])

        _library.impl(op, _hide_from_dynamo(kernel), key)

    for device_type in _AUTOCAST_DEVICES:
        register(device_type)
