"""A torch.fx tracer that refuses a forward which its graph would not reproduce.

Plain symbolic tracing silently drops side effects, bakes in tensors made on the way, turns `+=`
into `+` and takes the wrong branch of `isinstance(x, Tensor)`. Here each of these is kept or is
an error, and a submodule that causes an error is called whole instead.
"""

import copy
import inspect
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

IN_PLACE_OPERATORS = (
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.itruediv,
    operator.ifloordiv,
    operator.imod,
    operator.ipow,
    operator.iand,
    operator.ior,
    operator.ixor,
)
_TRACING_PACKAGES = {"torch", "dilconv", *sys.stdlib_module_names}


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def required_inputs(module: nn.Module) -> list[str]:
    """The arguments of forward that a graph takes. The others are traced at their defaults."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        raise TraceError("forward takes any number of inputs")
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


class _Proxy(fx.Proxy):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance reads this. Look past its helpers for who is asking.
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("is_tensor", "__instancecheck__"):
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _TRACING_PACKAGES:
            raise TraceError("forward branches on the type of a value")
        return type(self)


def _recorder(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


for _operator in IN_PLACE_OPERATORS:
    setattr(_Proxy, f"__{_operator.__name__}__", _recorder(_operator))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: Collection[type] = ()) -> None:
        super().__init__()
        self.opaque = opaque
        self.culprit: type | None = None
        self.autocast_depth = _autocast_depth()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            type(m) in self.opaque
            or has_hooks(m)
            or isinstance(m, nn.modules.conv._ConvNd)
            or type(m).forward.__module__.startswith("dilconv.")
            or super().is_leaf_module(m, module_qualified_name)
        )

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.culprit = self.culprit or type(m)
            raise

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _autocast_depth() != self.autocast_depth:
            raise TraceError("forward opens an autocast region")
        return _Proxy(node, self)

    def create_args_for_root(
        self, root_fn: Any, is_module: bool, concrete_args: Any = None
    ) -> tuple[Any, list[Any]]:
        names = required_inputs(self.root)
        return root_fn, [self.root, *(self.create_proxy("placeholder", n, (), {}) for n in names)]

    def create_arg(self, a: Any) -> Any:
        if type(a) is OrderedDict:
            items = self.create_arg(list(a.items()))
            return self.create_node("call_function", OrderedDict, (items,), {})
        if type(a) is not dict and issubclass(type(a), dict):
            raise TraceError(f"a graph would turn a {type(a).__name__} into a dict")
        return super().create_arg(a)


class _Attributes:
    """One module's attributes, and the contents of those that are containers, at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        live = [vars(module), *(v for v in vars(module).values() if isinstance(v, list | dict))]
        self.containers = [(container, copy.copy(container)) for container in live]

    def restore(self) -> bool:
        """Puts everything back. Returns whether anything had changed."""
        changed = False
        for live, saved in self.containers:
            if self._identities(live) != self._identities(saved):
                changed = True
                live.clear()
                (live.update if isinstance(live, dict) else live.extend)(saved)
        return changed

    @staticmethod
    def _identities(container: Any) -> list[int]:
        return list(map(id, container.values() if isinstance(container, dict) else container))


def _rereads_an_updated_value(graph: fx.Graph) -> bool:
    # Another name for it sees the update if it is a tensor, but not if it is a number.
    return any(
        user > node
        for node in graph.nodes
        if node.target in IN_PLACE_OPERATORS
        for user in node.args[0].users
    )


def trace(module: nn.Module) -> fx.GraphModule | None:
    """The module's forward as a graph over the same submodules, or None if it has none."""
    if "forward" in vars(module):
        return None
    snapshots = [_Attributes(each) for each in module.modules()]
    opaque: set[type] = set()
    while True:
        tracer = Tracer(opaque)
        try:
            graph = tracer.trace(module)
        except Exception:  # A proxy can make a model's own code raise anything.
            graph = None
        # This also catches tensors made during forward, which fx stores on the root.
        changed = [each.module for each in snapshots if each.restore()]
        if graph is not None and not changed:
            if _rereads_an_updated_value(graph):
                return None
            return fx.GraphModule(module, graph, type(module).__name__)
        culprits = {tracer.culprit, *(type(each) for each in changed if each is not module)}
        fresh = {culprit for culprit in culprits if culprit and culprit not in opaque}
        if not fresh:
            return None
        opaque |= fresh
