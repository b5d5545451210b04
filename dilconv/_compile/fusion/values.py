"""Stand-ins for tensors, and for what is computed from them, that record a torch.fx graph.

A stand-in answers no question about itself: its truth, length, type, hash and text all raise.
So code that runs to its end on stand-ins does the same for any tensors. Unlike `fx.Proxy`, they
need no process-wide patches, so a model may be traced while other threads run.
"""

import dis
import numbers
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx

_ARITHMETIC = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
IN_PLACE_OPERATORS = tuple(getattr(operator, f"i{name}") for name in _ARITHMETIC)
CONSTANTS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class UnprovableError(Exception):
    """The code does something that a graph would not repeat."""


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnprovableError


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, which would go on to ask a stand-in for its `__class__`."""
    return issubclass(type(value), classes)


def is_named_tuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and hasattr(cls, "_fields")


def node_of(value: "Value") -> fx.Node:
    return object.__getattribute__(value, "node")


def is_opaque(node: fx.Node) -> bool:
    """Whether the node runs code that may do anything."""
    return node.meta.get("is_opaque", False)


def argument(graph: fx.Graph, value: Any) -> Any:
    """The value as a node's argument."""
    cls = type(value)
    if cls is Value:
        return node_of(value)
    if cls in CONSTANTS:
        return value
    if cls.__module__ == "numpy" and is_a(value, (numbers.Integral, float)):
        return value.item()
    if cls is tuple or is_a(value, list):
        return (tuple if cls is tuple else list)(argument(graph, each) for each in value)
    if is_named_tuple(cls):
        return cls(*argument(graph, tuple(value)))
    if cls is slice:
        return slice(*argument(graph, (value.start, value.stop, value.step)))
    if cls is OrderedDict:
        return graph.call_function(OrderedDict, (argument(graph, list(value.items())),))
    if is_a(value, dict):
        return dict(argument(graph, list(value.items())))
    refuse()


def record(graph: fx.Graph, op: str, target: Any, args: Any = (), kwargs: Any = None) -> "Value":
    args, kwargs = argument(graph, (tuple(args), dict(kwargs or {})))
    return Value(graph.create_node(op, target, args, kwargs))


class Value:
    __slots__ = ("node",)

    def __init__(self, node: fx.Node) -> None:
        object.__setattr__(self, "node", node)

    def __getattribute__(self, name: str) -> "Value":
        if name.startswith("__"):
            refuse()
        return record(node_of(self).graph, "call_function", getattr, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> "Value":
        node: Any = node_of(self)
        if node.target is not getattr:
            refuse()
        node.meta["is_method"] = True
        owner, name = node.args
        return record(node.graph, "call_method", name, (Value(owner), *args), kwargs)

    def __format__(self, _: str) -> str:
        """A stand-in for text. The trace fails unless it ends in the message of `torch._assert`."""
        return f"<{node_of(record(node_of(self).graph, 'call_function', format)).name}>"

    def __iter__(self) -> Any:
        """Only `n, c, h, w = value` says how many items there are."""
        caller = sys._getframe(1)
        earlier = [i for i in dis.get_instructions(caller.f_code) if i.offset <= caller.f_lasti]
        if earlier[-1].opname != "UNPACK_SEQUENCE":
            refuse()
        node, items = node_of(self), self
        if node.op == "placeholder" or is_opaque(node) or node.target in ("values", "items"):
            items = record(node.graph, "call_function", tuple, (self,))  # it may have no indices
        return iter([items[index] for index in range(earlier[-1].argval)])  # type: ignore[index]


def _operator(function: Callable[..., Any], order: int = 1) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        if order < 0 and is_a(others[0], list):  # `items += value` comes here too, and must extend
            refuse()
        return record(node_of(self).graph, "call_function", function, (self, *others)[::order])

    return method


for _name in (*_ARITHMETIC, *_OTHER_OPERATORS, "getitem", "setitem"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"i{_name}")))
for _name in ("bool", "len", "contains", "hash", "repr", "str", "setattr", "delattr"):
    setattr(Value, f"__{_name}__", refuse)


class _ReloadingProxy(fx.Proxy):
    """Records `+=` as itself, where fx records `+`."""


def _proxy_operator(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, *others: self.tracer.create_proxy(
        "call_function", function, (self, *others), {}
    )


for _function in (*IN_PLACE_OPERATORS, operator.setitem):
    setattr(_ReloadingProxy, f"__{_function.__name__}__", _proxy_operator(_function))


class Tracer(fx.Tracer):
    """Torch unpickles a graph module by tracing its stored code with the tracer that it names."""

    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _ReloadingProxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if type(a) is OrderedDict:
            return self.create_node("call_function", type(a), (self.create_arg([*a.items()]),), {})
        return super().create_arg(a)
