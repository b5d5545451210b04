"""Joins the native ops to autograd, vmap, autocast and fake tensors.

Derivatives sit in each op's Autograd kernel, where those of torch's own ops do. A raw op is then
right under every transform, and tracers need no special knowledge of it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from dilconv._runtime import host, private
from dilconv._runtime.library import native

Op: TypeAlias = private.OpOverload
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_library = torch.library.Library("dilconv", "FRAGMENT")
_differentiable: dict[str, Callable[..., Any]] = {}  # by op
_lower_for_onnx: Callable[..., Any]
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


def name_of(op: Op) -> str:
    return op.overloadpacket.__name__


def validate(op: Op, *args: Any, out: Any = None) -> list[tuple[str, tuple[int, ...], list[int]]]:
    """Raises as the op would. Returns each result's dtype, shape and dim order."""
    if torch.compiler.is_dynamo_compiling():  # which traces ops, but no other native call
        op(*args)
        return []
    return native.describe(name_of(op), private.schema_of(op).overload_name, args, out)


def _register_fake(op: Op) -> None:
    def fake(*args: Any, out: Tensor | None = None) -> Any:
        if out is not None:
            validate(op, *args, out=out)
            return out
        results = tuple(
            torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=args[0].device)
            for dtype, shape, order in validate(op, *args)
        )
        return results[0] if len(results) == 1 else results

    torch.library.register_fake(op, fake, lib=_library)


def adopt(name: str, on_vendor: Callable[..., Any]) -> Op:
    """Gives every overload of a native op its fake kernel, and its form on PyTorch's kernels."""
    packet = getattr(torch.ops.dilconv, name)
    for overload in packet.overloads():
        op = getattr(packet, overload)
        op.tags.append(torch.Tag.pt2_compliant_tag)  # the stable ABI has no tags before 2.12
        _register_fake(op)
    host.define_op(str(private.schema_of(packet.default)).removeprefix("dilconv::"), on_vendor)
    return packet.default


def wants_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and private.any_requires_grad(*tensors)


def _is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def register_onnx(lower: Callable[..., Any]) -> None:
    """`lower(op, *args)` runs in place of every op during an ONNX export."""
    global _lower_for_onnx
    _lower_for_onnx = lower


def call(op: Op, *args: Any) -> Any:
    """`op(*args)`, without the trips through the dispatcher that would only lead back here."""
    if torch.compiler.is_compiling() or private.is_transformed():
        return op(*args)
    if torch.jit.is_tracing():  # that tracer sits above every kernel
        return _lower_for_onnx(op, *args) if _is_exporting_onnx() else op(*args)
    if not wants_gradient(args):
        with private.below_autograd():
            return op.op(*args)
    # These act before autograd does. So does the batching of gradients, inside a backward pass.
    if (
        private.is_any_autocast_enabled()
        or has_torch_function(args)
        or private.backward_pass_id() >= 0
    ):
        return op(*args)
    return _differentiable[op.__name__](*args)


def is_awaited(node: Any) -> bool:
    try:
        return private.will_execute_node(node)
    except RuntimeError:  # a leaf that autograd.grad asks for, or a call outside the engine
        return True


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """`needs_input_grad`, less the inputs that this run of autograd was not asked about."""
    needed = ctx.needs_input_grad
    # The engine asks a node for at least one gradient.
    if needed.count(True) == 1 or torch.compiler.is_compiling():
        return needed
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple([each and is_awaited(next(nodes)) for each in needed])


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
    kinds = [str(argument.type) for argument in private.schema_of(op).arguments]
    tensor_count = sum("Tensor" in kind for kind in kinds)
    no_gradients, no_tangents = (None,) * (tensor_count + 1), (None,) * (len(kinds) - tensor_count)

    # All but the tensors travel as one argument, since a Function has a cost for each.
    def forward(ctx: Any, *tensors_and_rest: Any) -> Any:
        rest, modes = tensors_and_rest[-1]
        args = tensors_and_rest[:-1] + rest
        with private.below_autograd():
            if modes is None:
                output = op.op(*args)
            else:  # a Function turns both off, but enclosing torch.func transforms need them
                with torch.set_grad_enabled(modes[0]), private.set_forward_grad_enabled(modes[1]):
                    output = op(*args)
        ctx.set_materialize_grads(False)
        save(ctx, output, *args)
        return output

    def vjp(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None and grads[-1] is None:  # no op has more than two results
            return no_gradients
        results = backward(ctx, ctx.saved_tensors, wanted_gradients(ctx), *grads)
        return (*results, *no_gradients)[: tensor_count + 1]

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # With forward mode left off, an enclosing jvp would silently see a constant.
        with private.set_forward_grad_enabled(True):
            saved = [t if t is None else private.unpack_dual(t, 0)[0] for t in ctx.saved_tensors]
            return tangent(ctx, saved, *tangents[:-1], *no_tangents)

    title = f"Dilconv{name_of(op).title().replace('_', '')}"
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(vjp),
        "jvp": staticmethod(jvp),
    }
    function: Any = type(title, (torch.autograd.Function,), dict(methods))
    # A Function would hand the call back to torch.func, which has already dispatched it here.
    single_level: Any = type(title, (private.SingleLevelFunction,), dict(methods))

    def apply(*args: Any) -> Any:
        tensors, rest = args[:tensor_count], args[tensor_count:]
        if not private.are_transforms_active():
            return function.apply(*tensors, (rest, None))
        modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()
        with private.single_level_functions():
            return single_level.apply(*tensors, (rest, modes))

    differentiable = functools.partial(around, apply) if around else apply

    def kernel(*args: Any) -> Any:
        if _is_exporting_onnx():
            return _lower_for_onnx(op, *args)
        if wants_gradient(args) or private.is_transformed():
            return differentiable(*args)
        with private.below_autograd():
            return op.op(*args)

    _differentiable[op.__name__] = differentiable
    _library.impl(name_of(op), private.hide_from_dynamo(kernel), "Autograd")


def register_vmap(op: Op, rule: Callable[..., Any]) -> None:
    torch.library.register_vmap(op, rule, lib=_library)


def register_autocast(op: Op, count: int) -> None:
    """Casts the first `count` arguments to autocast's dtype, unless the first is not a float."""

    def register(device_type: str) -> None:
        key = f"Autocast{device_type.upper()}"
        keys = private.DispatchKeySet(getattr(private.DispatchKey, key))

        def cast(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
                return tensor
            return tensor.to(torch.get_autocast_dtype(device_type))

        def kernel(*args: Any) -> Any:
            with private.excluding_keys(keys):
                if not args[0].is_floating_point():
                    return op(*args)
                return op(*map(cast, args[:count]), *args[count:])

        _library.impl(op, private.hide_from_dynamo(kernel), key)

    for device_type in _AUTOCAST_DEVICES:
        register(device_type)
