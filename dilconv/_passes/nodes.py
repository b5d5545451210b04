"""Reading, adding and replacing the nodes of an ATen graph."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from dilconv._runtime import private

aten, prims = torch.ops.aten, torch.ops.prims
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# In a node's meta: its strides may differ from the eager model's, so its value is to be redone.
MOVED = "dilconv_moved"
_DESCRIBES_VALUE = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "desc", MOVED)


def value(node: Any) -> Any:
    """A node's fake value. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_op(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.target, private.OpOverload)


def name(node: Any) -> str:
    """The name of an op of torch's or ours, without its overload. Otherwise an empty string:
    another library's `relu` may do anything.
    """
    is_known = is_op(node) and node.target.namespace in ("aten", "prims", "dilconv")
    return node.target.overloadpacket.__name__ if is_known else ""


def is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "") == "dilconv"


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def update(node: fx.Node, **changes: Any) -> None:
    """Sets some arguments of one of our ops."""
    given = arguments(node) | changes
    node.args, node.kwargs = tuple(given.values()), {}


def squared(node: Any) -> Any:
    """The node of which this one is the square, if it is one."""
    is_power = name(node) == "pow" and node.args[1] == 2
    is_product = name(node) == "mul" and node.args[0] is node.args[1]
    return node.args[0] if is_power or is_product or name(node) == "square" else None


def is_native(tensor: Any) -> bool:
    """Whether all of the engine's steps take it."""
    return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype == torch.float32


def is_computed(tensor: Any) -> bool:
    """Whether the engine's expressions and statistics take it."""
    is_float = getattr(tensor, "dtype", None) in (torch.float32, torch.bfloat16, torch.float16)
    return is_float and tensor.is_cpu


def static(size: Any) -> int | None:
    """A size as an integer, if it is the same on every call."""
    size = value(size)
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size


def per_axis(values: Any, rank: int) -> list[Any]:
    """ATen lets one value stand for every axis."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * rank if len(values) == 1 else values


def same_shape(first: Tensor, second: Tensor) -> bool:
    return first.dim() == second.dim() and statically_known_true(sym_eq(first.shape, second.shape))


def alike(first: Any, second: Any) -> bool:
    """Whether both nodes are tensors of one shape, dtype and device."""
    a, b = value(first), value(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return a.dtype == b.dtype and a.device == b.device and same_shape(a, b)


def depends_on_data(node: fx.Node) -> bool:
    """Whether a size that the node takes or gives is known only once the graph runs."""
    return any(has_data_dependent_size(value(each)) for each in (node, *node.all_input_nodes))


def has_data_dependent_size(fake: Any) -> bool:
    is_tensor = isinstance(fake, Tensor) and fake.layout == torch.strided
    if is_tensor and {*map(type, (*fake.shape, *fake.stride(), fake.storage_offset()))} == {int}:
        return False  # far sooner than torch would say so
    return isinstance(fake, Tensor | torch.SymInt) and bool(free_unbacked_symbols(fake))


def suits_kernels(node: fx.Node) -> bool:
    """Whether all that the node reads are float tensors with elements, on a device of ours."""
    tensors = [v for v in map(value, node.all_input_nodes) if isinstance(v, Tensor)]
    return (
        tensors[0].dtype in FLOATS
        and all(t.device.type in ("cpu", "cuda") and t.layout == torch.strided for t in tensors)
        and not depends_on_data(node)
        and all(static(t.numel()) != 0 for t in tensors)
    )


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    return name(node) == "_unsafe_view" or (is_op(node) and node.target.is_view)  # type: ignore[union-attr]


def base(node: Any) -> fx.Node:
    """The node that owns the memory of this one."""
    while is_view(node):
        node = node.args[0]
    return node


def is_cast(node: fx.Node) -> bool:
    if name(node) == "_to_copy":
        return value(node).device == value(node.args[0]).device
    return name(node) == "convert_element_type"


def sole_reader(node: fx.Node) -> fx.Node | None:
    """The one node that reads this one, if both run in the same direction of training."""
    if len(node.users) != 1:
        return None
    (reader,) = node.users
    return reader if is_backward(reader) == is_backward(node) else None


def is_backward(node: fx.Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def backward_readers(node: fx.Node) -> list[fx.Node]:
    """Those that need more than its sizes."""
    return [each for each in node.users if is_backward(each) and not name(each).startswith("sym_")]


def may_be_saved(node: Any) -> bool:
    """Whether a backward pass can read it. A caller may write to inputs and results before then."""
    if is_backward(node) or backward_readers(node):
        return True
    shown = (reader.op == "output" or not is_op(reader) for reader in base(node).users)
    return base(node).op != "placeholder" and not any(shown)


def example(size: Any) -> int:
    """A size in the traced call. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def order(tensor: Tensor) -> list[int]:
    """A tensor's axes from outermost to innermost in memory."""
    sizes, strides = ([example(n) for n in values] for values in (tensor.shape, tensor.stride()))
    # An axis of size 1 has the stride of the axis just outside it.
    return sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] == 1))


def evaluate(node: fx.Node) -> None:
    """Recomputes a node's fake value from those of its inputs."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    with _fake_mode(node.graph), private.enable_python_dispatcher(), torch.no_grad():
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    for key in _DESCRIBES_VALUE:
        node.meta.pop(key, None)
    node.meta["val"] = result


def _fake_mode(graph: fx.Graph) -> Any:
    return next(value(node).fake_mode for node in graph.nodes if hasattr(value(node), "fake_mode"))


def without_guards(graph: fx.Graph) -> contextlib.AbstractContextManager[Any]:
    """For new nodes whose conditions follow from the model's own."""
    known = shape_env(graph)
    return known.suppress_guards() if known else contextlib.nullcontext()


def shape_env(graph: fx.Graph) -> Any:
    return _fake_mode(graph).shape_env


def replace(old: fx.Node, new: fx.Node) -> None:
    """Makes the readers of `old` read `new`, whose strides may differ."""
    for reader in old.replace_all_uses_with(new):
        reader.meta[MOVED] = True
    old.graph.erase_node(old)


class Builder:
    """Adds nodes before `place`. They take their source location and training tags from `like`."""

    def __init__(self, place: fx.Node, like: fx.Node | None = None) -> None:
        self._place = place
        meta = (like or place).meta
        self._meta = {key: entry for key, entry in meta.items() if key not in _DESCRIBES_VALUE}

    def add(self, target: Any, args: Sequence[Any], kwargs: Any, result: Any) -> fx.Node:
        """A call whose fake value is known."""
        with self._place.graph.inserting_before(self._place):
            node = self._place.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(self._meta, val=result)
        return node

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.add(target, args, kwargs, None)
        evaluate(node)
        return node

    def arithmetic(self, function: Any, *sizes: Any) -> Any:
        """Of integers and nodes for sizes."""
        is_known = not any(isinstance(size, fx.Node) for size in sizes)
        return function(*sizes) if is_known else self(function, *sizes)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        same = value(node).dtype == dtype
        return node if same else self(prims.convert_element_type.default, node, dtype)

    def sizes(self, node: fx.Node) -> list[Any]:
        """A tensor's shape as arguments: integers, and nodes for the sizes that vary."""
        return [self.size(node, axis) for axis in range(value(node).dim())]

    def size(self, node: fx.Node, axis: int) -> Any:
        size = static(value(node).shape[axis])
        return self(aten.sym_size.int, node, axis) if size is None else size

    def permuted(self, node: fx.Node, axes: Sequence[int]) -> fx.Node:
        return node if list(axes) == sorted(axes) else self(aten.permute.default, node, list(axes))

    def unpermuted(self, node: fx.Node, axes: Sequence[int]) -> fx.Node:
        return self.permuted(node, [axes.index(axis) for axis in range(len(axes))])

    def laid_out(self, node: fx.Node, axes: Sequence[int], *, copy: bool = True) -> fx.Node:
        """The tensor, dense with these axes from outermost to innermost."""
        op = aten.clone.default if copy else aten.contiguous.default
        dense = self(op, self.permuted(node, axes), memory_format=torch.contiguous_format)
        return self.unpermuted(dense, axes)
