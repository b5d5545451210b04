"""Has Inductor allocate each chain's result, and call the op's `out` variant.

It can then reuse the memory, or place it inside a concatenation.
"""

from typing import Any

import torch
from torch import fx

from dilconv._passes import layout, nodes
from dilconv._passes.chain import OP, Chain
from dilconv._runtime import private

ir, V = private.inductor_ir, private.inductor_virtualized.V
register_lowering = private.inductor_lowering.register_lowering


class _ChainCall(private.inductor_ir.ExternKernelOut):
    """Its buffer has the result's axes in the order `axes`."""

    def __init__(self, buffer: Any, args: tuple[Any, ...], axes: list[int]) -> None:
        fakes = map(nodes.value, V.graph.current_node.args[-len(args) :])
        self.call_args = list(map(_readable, args, fakes))
        self.axes = axes
        super().__init__(buffer, [arg for arg in self.call_args if isinstance(arg, ir.IRNode)])

    def codegen(self, wrapper: Any) -> None:
        tensors = iter(self.inputs)
        args = [
            next(tensors).codegen_reference()  # type: ignore[union-attr]
            if isinstance(arg, ir.IRNode)
            else wrapper.val_to_arg_str(arg)
            for arg in self.call_args
        ]
        out = self.codegen_reference()
        if self.axes != sorted(self.axes):
            out += f".permute({[self.axes.index(axis) for axis in range(len(self.axes))]})"
        wrapper.writeline(f"torch.ops.dilconv.conv_chain.out({', '.join(args)}, out={out})")


def in_memory(tensor: Any, axes: list[int]) -> Any:
    """If the tensor is yet to be written, it gets these axes from outermost to innermost."""
    tensor = ir.ExternKernel.realize_input(tensor)
    if not isinstance(tensor.maybe_get_layout(), ir.FlexibleLayout):
        return tensor
    ranks = [axes[::-1].index(axis) for axis in range(len(axes))]
    return ir.ExternKernel.require_stride_order(tensor, ranks)


def _readable(argument: Any, fake: Any) -> Any:
    """The kernels read any strides, so no tensor is copied for them."""
    if not isinstance(argument, ir.IRNode):
        return argument
    channels = nodes.example(fake.shape[1]) if fake.dim() >= 3 else 0
    return in_memory(argument, layout.preferred_order(fake.dim(), channels))


def _buffer(kind: Any, *, with_strides: bool) -> Any:
    result = nodes.value(V.graph.current_node)
    lists = (result.shape, result.stride()) if with_strides else (result.shape,)
    return kind(result.device, result.dtype, *map(ir.convert_shape_to_inductor, lists))


@register_lowering(OP, type_promotion_kind=None)
def _lower_chain(*args: Any) -> Any:
    if V.graph.cpp_wrapper or V.graph.fx_wrapper or nodes.depends_on_data(V.graph.current_node):
        return private.inductor_lowering.fallback_handler(OP, add_to_fallback_set=False)(*args)
    buffer = _buffer(ir.FixedLayout, with_strides=True)
    return ir.TensorBox.create(_ChainCall(buffer, args, list(range(len(buffer.size)))))


def _permuted_chain(*args: Any) -> torch.Tensor:
    return OP(*args[1:]).permute(args[0]).contiguous()


# A chain's result with its axes in memory order. It exists only between our last pass and lowering.
_library = torch.library.Library("dilconv", "FRAGMENT")
_library.define(f"permuted_chain(int[] axes, {str(OP._schema).partition('(')[2]}")
_library.impl("permuted_chain", _permuted_chain, "CompositeExplicitAutograd")
torch.library.register_fake("dilconv::permuted_chain", _permuted_chain, lib=_library)
_PART = torch.ops.dilconv.permuted_chain.default


@register_lowering(_PART, type_promotion_kind=None)
def _lower_part(axes: list[int], *args: Any) -> Any:
    """A concatenation takes over a buffer whose layout is still open."""
    call = _ChainCall(_buffer(ir.FlexibleLayout, with_strides=False), args, list(axes))
    return ir.TensorBox.create(call)


def write_into_concatenations(graph: fx.Graph) -> None:
    """Finds the chains that only a channels-last concatenation reads, which is spelled permuted."""
    if private.inductor_config.cpp_wrapper or private.inductor_config.fx_wrapper:
        return
    for cat in graph.find_nodes(op="call_function", target=nodes.aten.cat.default):
        for part in cat.all_input_nodes:
            if part.target is not nodes.aten.permute.default or cat.args[0].count(part) != 1:
                continue
            chain, axes = part.args
            if chain.target is OP and len(chain.users) == len(part.users) == 1:
                part.target, part.args = _PART, (list(axes), *Chain.of(chain).args)
                graph.erase_node(chain)
