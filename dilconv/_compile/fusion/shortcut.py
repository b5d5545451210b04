"""Stands in for a module's `forward` for as long as the guards of its graph hold."""

import dataclasses
import inspect
from collections.abc import Callable
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module

from dilconv._compile.fusion import tracing
from dilconv._compile.fusion.chains import merge_chains
from dilconv._compile.fusion.guards import Guards, Note
from dilconv._compile.fusion.layers import Chain

_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


@dataclasses.dataclass(frozen=True)
class Route:
    """A module's graph as a function of its required inputs."""

    inputs: list[str]
    needs_tensors: bool
    guards: Guards
    chains: dict[str, Chain]
    run: Callable[..., Any]


def _function(module: nn.Module, graph: fx.Graph, chains: dict[str, Chain]) -> Callable[..., Any]:
    """The graph's code, over the very layers that were traced and their tensors of the moment."""
    layers: dict[str, Any] = {}
    for index, node in enumerate(graph.nodes):
        name = f"layer{index}"
        if node.op == "call_module":
            layers[name] = chains.get(node.target) or module.get_submodule(node.target)
            node.target = name
        elif node.op == "get_attr":
            owner, _, attribute = node.target.rpartition(".")
            layers[name] = module.get_submodule(owner)
            node.target = f"{name}.{attribute}"
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)
    return MethodType(namespace["forward"], SimpleNamespace(**layers))


def find_route(module: nn.Module) -> Route | None:
    """None unless the module has a graph that can be trusted and that merges something."""
    trace = tracing.trace(module)
    if trace is None or not trace.is_right_under_guards:
        return None
    chains = merge_chains(module, trace.graph)
    if not chains:
        return None
    trace.guards.empty += [getattr(torch_module, f"_global_{name}") for name in _GLOBAL_HOOKS]
    run = _function(module, trace.graph, chains)
    needs_tensors = Note.NONE_TEST in trace.guards.notes
    return Route(tracing.required_inputs(module), needs_tensors, trace.guards, chains, run)


class Shortcut(tracing.StandsInForForward):
    """Runs the module's graph when that is right, and the module's own forward when it is not.

    When a guard fails, as after a new hook or setting, the module is traced again. That happens at
    the 1st, 2nd, 4th, 8th... failure, so a setting that keeps changing costs next to nothing.
    """

    def __init__(self, module: nn.Module, route: Route | None = None) -> None:
        self._module, self._route, self._failures = module, route, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self._module,)  # a route's guards watch the original's objects

    @property
    def __wrapped__(self) -> MethodType:
        """Gives `inspect.signature` the names of the arguments."""
        return MethodType(type(self._module).forward, self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def _current_route(self) -> Route | None:
        route = self._route
        if route is not None and route.guards.hold():
            return route
        self._failures = failures = self._failures + 1
        if failures.bit_count() > 1 or torch.compiler.is_compiling():
            return None
        route = find_route(self._module)
        self._route = route or self._route
        return route if route is not None and route.guards.hold() else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo has guards of its own, for the module's own code.
        if not torch.compiler.is_dynamo_compiling() and (route := self._current_route()):
            names = route.inputs[len(args) :]
            if len(args) <= len(route.inputs) and kwargs.keys() == set(names):
                inputs = [*args, *map(kwargs.get, names)]
                if not route.needs_tensors or all(isinstance(each, Tensor) for each in inputs):
                    return route.run(*inputs)
        return type(self._module).forward(self._module, *args, **kwargs)


def add_shortcuts(module: nn.Module, done: dict[int, set[Any]]) -> set[Any]:
    """Gives one to each module that gains by it, and returns the chains that they run.

    Those inside a module serve when its own guards fail, or when they are called directly.
    """
    if id(module) in done:
        return done[id(module)]
    merged = done[id(module)] = set()
    for child in module.children():
        merged |= add_shortcuts(child, done)
    holds_one = any(isinstance(m, nn.modules.conv._ConvNd) for m in [*module.modules()][1:])
    # A graph module's copies and pickles would drop the shortcut, or choke on it.
    is_free = "forward" not in vars(module) and not isinstance(module, fx.GraphModule)
    if holds_one and is_free and (route := find_route(module)):
        own = {(id(c.conv), id(c.norm), c.sum, c.activation) for c in route.chains.values()}
        if not own <= merged or Note.OPAQUE_CALL not in route.guards.notes:
            module.forward = Shortcut(module, route)
            merged |= own
    return merged
