"""A module's `forward` as a graph, and how far that graph can be trusted."""

import dataclasses
import functools
import inspect
import math
import operator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from dilconv import functional, tf
from dilconv._compile.fusion.guards import MISSING, Guards, Note
from dilconv._compile.fusion.sandbox import Sandbox, View
from dilconv._compile.fusion.values import (
    IN_PLACE_OPERATORS,
    Value,
    argument,
    is_a,
    is_opaque,
    record,
    refuse,
)
from dilconv._runtime.torch_layers import own_classes, own_names

_OP_NAMESPACES = (torch, F, torch.fft, torch.linalg, torch.special, functional, tf)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CALL_METHODS = {"__call__", "_wrapped_call_impl", "_call_impl"}
# What `chains` reads of a layer that a graph calls whole.
_LAYER_SETTINGS = (
    *("training", "inplace", "negative_slope"),
    *("alpha", "approximate", "min_val", "max_val"),
)
_QUESTIONS = (torch.is_grad_enabled, torch.jit.is_tracing, torch.compiler.is_compiling)
_NEVER_NONE = ("shape", "ndim", "dtype", "device")


class StandsInForForward:
    """An instance's `forward` that does just what its class's does."""


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: fx.Graph  # its targets are paths in the traced module
    guards: Guards
    is_right_under_guards: bool  # if it has a test for None, for inputs that are tensors
    is_always_right: bool  # it is a function of its inputs and the model's tensors, and no more


def required_inputs(module: nn.Module) -> list[str]:
    """The arguments of forward that a graph takes. The others are traced at their defaults."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        refuse()
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


def runs_only_forward(module: nn.Module, guards: Guards) -> bool:
    """Whether calling the module runs its class's forward and nothing else."""
    attributes = vars(module)
    for name in _HOOKS:
        guards.contents(guards.entry(attributes, name))
    forward = guards.entry(attributes, "forward")
    guards.class_of(module)
    return (
        (forward is MISSING or isinstance(forward, StandsInForForward))
        and not any(attributes[name] for name in _HOOKS)
        and guards.entry(attributes, "_compiled_call_impl") in (MISSING, None)
        and not own_names(module) & _CALL_METHODS
        and not isinstance(module, torch.jit.ScriptModule)
    )


@functools.cache
def _ops() -> set[Any]:
    """The functions that a graph calls as they are, rather than through their code."""
    members = (member for namespace in _OP_NAMESPACES for member in vars(namespace).values())
    return {member for member in members if is_a(member, _FUNCTIONS)}


def _nodes(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _is_container(value: Any) -> bool:
    return is_a(value, (list, dict)) or (is_a(value, tuple) and any(map(_is_container, value)))


def _is_plain_parametrization(layer: nn.Module) -> bool:
    members = layer.parametrizations.modules() if parametrize.is_parametrized(layer) else ()  # type: ignore[union-attr]
    return not any(own_classes(type(member)) for member in members)


def _dissolves(module: nn.Module) -> bool:
    """Whether nothing that a user can call is lost with the module's class."""
    bases = own_classes(type(module))
    methods = {n for b in bases for n, v in vars(b).items() if hasattr(type(v), "__get__")}
    offered = {n for n in methods if not n.startswith("_") or hasattr(nn.Module, n)}
    hooked = module._state_dict_hooks or module._load_state_dict_pre_hooks
    return not hooked and offered <= {
        "__init__",
        "__dict__",
        "__weakref__",
        "forward",
        "extra_repr",
    }


class _Recorder(Sandbox):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root
        self._paths = {id(module): path for path, module in root.named_modules()}

    def _path(self, module: Any) -> str:
        return self._paths[id(module)] if id(module) in self._paths else refuse()

    def tensor(self, tensor: Tensor, owner: nn.Module | None = None, name: str = "") -> Value:
        if owner is None:  # a member of a list
            path = next((n for n, p in self.root.named_parameters() if p is tensor), None)
            return record(self.graph, "get_attr", path or refuse())
        return record(self.graph, "get_attr", f"{self._path(owner)}.{name}".removeprefix("."))

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, nn.Module):
            return self._call_module(target, args, kwargs)
        if target is torch.jit.is_scripting:
            return False
        if any(target is question for question in _QUESTIONS) and not args:
            self.guards.notes.append(Note.SETTING)
            return self.guards.answer(target)
        if isinstance(target, type) and dataclasses.is_dataclass(target):
            return self._call_opaque("call_function", target, args, kwargs)
        is_math = getattr(math, getattr(target, "__name__", ""), None) is target
        if not is_math and not (is_a(target, _FUNCTIONS) and target in _ops()):
            return super().call(target, args, kwargs)
        if not _nodes(argument(self.graph, (args, kwargs))):
            return target(*args, **kwargs) if is_math else refuse()
        if target is torch._assert:
            for text in self.graph.find_nodes(op="call_function", target=format):
                if f"<{text.name}>" in args[1]:
                    self.graph.erase_node(text)
        if isinstance(target, FunctionType) and len(args) > 1:  # so that F.relu(x, True) is legible
            parameters = inspect.signature(target).parameters.values()
            names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            if len(names) >= len(args):
                args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False), **kwargs)
        if target in torch.overrides.get_ignored_functions():  # fx could not unpickle it
            self.guards.notes.append(Note.NEEDS_MODEL)
        return record(self.graph, "call_function", target, args, kwargs)

    def _call_opaque(self, op: str, target: Any, args: Any, kwargs: dict[str, Any]) -> Value:
        if _is_container((*args, *kwargs.values())):  # a graph would not see what is put in it
            refuse()
        self.guards.notes.append(Note.OPAQUE_CALL)
        value = record(self.graph, op, target, args, kwargs)
        argument(self.graph, value).meta["is_opaque"] = True
        return value

    def inline(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _dissolves(module):
            self.guards.notes.append(Note.NEEDS_MODEL)
        forward = self.inherited(type(module).__mro__, "forward")
        result = super().call(forward, (View(self, module), *args), kwargs)
        return refuse() if self.graph.find_nodes(op="call_function", target=format) else result

    def _call_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Value:
        """One of torch's layers or ours, whose forward changes nothing but maybe its input."""
        for name in _LAYER_SETTINGS:
            if name in vars(layer):
                self.guards.entry(vars(layer), name)
        if layer.training or own_classes(type(layer)) or not _is_plain_parametrization(layer):
            self.guards.notes.append(Note.NEEDS_MODEL)
        return record(self.graph, "call_module", self._path(layer), args, kwargs)

    def _call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        facts, count = self.guards.mark(), len(self.graph.nodes)
        computes_its_own_way = own_names(module) & {"forward", "_conv_forward"}
        if not runs_only_forward(module, self.guards):
            pass
        elif isinstance(module, nn.modules.conv._ConvNd):
            patched = self.guards.entry(vars(module), "_conv_forward") is not MISSING
            if not computes_its_own_way and not patched:
                return self._call_layer(module, args, kwargs)
        elif computes_its_own_way or isinstance(module, nn.Sequential | fx.GraphModule):
            try:
                return self.inline(module, args, kwargs)
            except Exception:  # stand-ins can make a model's own code raise anything
                for node in list(self.graph.nodes)[count:][::-1]:
                    self.graph.erase_node(node)
                self.guards.forget_since(facts)
        elif module._modules.keys() <= {"parametrizations"}:
            return self._call_layer(module, args, kwargs)
        return self._call_opaque("call_module", self._path(module), args, kwargs)


def _rereads_an_updated_value(graph: fx.Graph) -> bool:
    """Another name for it sees the update if it is a tensor, but not if it is a number."""
    updates = (node for node in graph.nodes if node.target in IN_PLACE_OPERATORS)
    return any(user > node for node in updates for user in node.args[0].users)


def torch_name(node: fx.Node) -> str:
    """The name of the tensor method or torch function that the node calls, or an empty string."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(vars(space).get(name) is node.target for space in (torch, F)) else ""


def may_write_in_place(root: nn.Module, node: fx.Node) -> bool:
    if is_opaque(node) or node.target in (*IN_PLACE_OPERATORS, operator.setitem):
        return True
    if node.op == "call_module":
        return not node.meta.get("is_chain") and getattr(layer_of(root, node), "inplace", False)
    in_place = torch_name(node).endswith("_") or node.kwargs.get("inplace", False) is not False
    return in_place or "out" in node.kwargs


def layer_of(root: nn.Module, node: fx.Node) -> Any:
    return root.get_submodule(str(node.target))


def _may_write_to_the_model(root: nn.Module, graph: fx.Graph) -> bool:
    aliases: set[Any] = set()
    for node in graph.nodes:
        subjects = _nodes((node.args[:1], node.kwargs.get("out")))
        if node.op == "get_attr" or aliases.intersection(subjects):
            if may_write_in_place(root, node):
                return True
            aliases.add(node)
    return False


def trace(module: nn.Module) -> Trace | None:
    """None if the module's forward does something that a graph would not repeat.

    A submodule of which that is true is called whole. Nothing is changed either way.
    """
    recorder = _Recorder(module)
    graph, guards = recorder.graph, recorder.guards
    try:
        inputs = {name: Value(graph.placeholder(name)) for name in required_inputs(module)}
        kinds = inspect.signature(type(module).forward).parameters
        named = {n: v for n, v in inputs.items() if kinds[n].kind is kinds[n].KEYWORD_ONLY}
        positional = tuple(value for name, value in inputs.items() if name not in named)
        graph.output(argument(graph, recorder.inline(module, positional, named)))
    except Exception:  # stand-ins can make a model's own code raise anything
        return None
    may_be_none = Note.OPAQUE_CALL in guards.notes
    for node in reversed(graph.nodes):
        if node.target is getattr:
            may_be_none |= not node.meta.get("is_method") and node.args[1] not in _NEVER_NONE
        if node.target is tuple:  # fx could not unpickle it
            guards.notes.append(Note.NEEDS_MODEL)
        if not node.users and (node.target is getattr or node.op == "get_attr"):
            graph.erase_node(node)
    if _rereads_an_updated_value(graph):
        return None
    guards.drop_repeats()
    notes = guards.notes
    # Guards are checked before a call, so they miss what opaque code changes during it.
    late = notes[notes.index(Note.OPAQUE_CALL) :] if Note.OPAQUE_CALL in notes else []
    is_right = Note.SETTING not in late and not (may_be_none and Note.NONE_TEST in notes)
    return Trace(graph, guards, is_right, not notes and not _may_write_to_the_model(module, graph))
