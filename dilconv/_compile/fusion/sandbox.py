"""Runs Python code where it can change nothing, and can read only under a guard.

A function runs as a twin over its own bytecode, whose globals, closure and arguments are ours.
Tensors are `Value`s, constants are themselves, containers are frozen copies, and any other object
is a read-only `View`. What is not provided for here raises, so nothing needs to be forbidden but
the few instructions that act without asking an object.
"""

import dis
import enum
import functools
import itertools
import math
import numbers
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from dilconv._compile.fusion.guards import MISSING, Guards, Note
from dilconv._compile.fusion.values import CONSTANTS, Tracer, Value, is_a, is_named_tuple, refuse
from dilconv._runtime.torch_layers import nested_code

# These touch their arguments only through operators, which stand-ins record or refuse.
_SAFE_BUILTINS: tuple[Any, ...] = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, int, iter, len, list, map),
    *(max, min, next, pow, range, reversed, round, slice, sorted, str, sum, tuple, zip),
)
_SAFE_CALLABLES = (
    *_SAFE_BUILTINS,
    *(OrderedDict, torch.device, functools.reduce, itertools.chain, itertools.islice),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.getitem),
)
_UNSAFE_INSTRUCTIONS = ("STORE_GLOBAL", "DELETE_GLOBAL", "MATCH_")
_HANDLER_INSTRUCTIONS = ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH")
# The methods of torch's containers that only read, and so may run as they are.
_READERS = (
    *("__iter__", "__len__", "__getitem__", "__contains__"),
    *("keys", "values", "items", "children", "named_children"),
)
_CODE = (FunctionType, BuiltinFunctionType, ModuleType, type, staticmethod, classmethod, property)


class _Screening(NamedTuple):
    is_safe: bool
    tests_none: bool = False
    has_try: bool = False


@functools.lru_cache(maxsize=1024)
def _screen(outer: CodeType) -> _Screening:
    tests_none, handlers, matches = False, 0, 0
    for code in nested_code(outer):
        steps = list(dis.get_instructions(code))
        for before, step in itertools.pairwise(steps[:1] + steps):
            name = step.opname
            after_none = before.opname == "LOAD_CONST" and before.argval is None
            if (
                name.startswith(_UNSAFE_INSTRUCTIONS)
                or (name in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer.co_freevars)
                or (name == "IS_OP" and not after_none)  # `is` asks neither side
                or (name in _HANDLER_INSTRUCTIONS and code is not outer)
            ):
                return _Screening(is_safe=False)
            tests_none |= name == "IS_OP" or name.endswith("_NONE")
            handlers += name in _HANDLER_INSTRUCTIONS
            matches += name.endswith("_EXC_MATCH")
    # A handler that names an exception cannot hide a refusal: the sandbox has no such names.
    return _Screening(matches == handlers, tests_none, handlers > 0)


def _inside(view: "View") -> tuple["Sandbox", Any]:
    return object.__getattribute__(view, "inside")


def _unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwrapped, value))
    return _inside(value)[1] if type(value) is View else value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self, name)(*args)


class View:
    """An object as the sandboxed code sees it."""

    __slots__ = ("inside",)

    def __init__(self, sandbox: "Sandbox", target: Any) -> None:
        object.__setattr__(self, "inside", (sandbox, target))

    def __getattribute__(self, name: str) -> Any:
        sandbox, target = _inside(self)
        return sandbox.read(target, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, target = _inside(self)
        return sandbox.call(target, args, kwargs)

    def __bool__(self) -> bool:
        for name in ("__bool__", "__len__"):
            if hasattr(type(_unwrapped(self)), name):
                return bool(getattr(self, name)())
        return True

    def __hash__(self) -> int:
        target = _unwrapped(self)
        return id(target) if type(target).__eq__ is object.__eq__ else refuse()

    def __eq__(self, other: object) -> bool:
        return refuse() if type(other) is Value else View.__hash__(self) == id(_unwrapped(other))

    __iter__, __len__, __getitem__, __contains__ = map(_forwarded, _READERS[:4])
    __setattr__ = __delattr__ = __repr__ = __str__ = __format__ = refuse  # type: ignore[assignment]


class _Super:
    """What `super` returns in the sandbox."""

    def __init__(self, cls: Any = None, view: Any = None) -> None:
        if cls is None:
            caller = sys._getframe(1)
            cls, view = (caller.f_locals[n] for n in ("__class__", caller.f_code.co_varnames[0]))
        self.inside = *_inside(view), _unwrapped(cls)

    def __getattribute__(self, name: str) -> Any:
        sandbox, target, cls = object.__getattribute__(self, "inside")
        bases = type(target).__mro__
        return sandbox.bind(target, name, sandbox.inherited(bases[bases.index(cls) + 1 :], name))


def _isinstance(value: Any, classes: Any) -> bool:
    if type(value) is Value:
        refuse()
    return isinstance(_unwrapped(value), _unwrapped(classes))


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return refuse() if default and type(value) is Value else getattr(value, name, *default)


def _hasattr(value: Any, name: str) -> bool:
    return _getattr(value, name, MISSING) is not MISSING


_BUILTINS = {function.__name__: function for function in _SAFE_BUILTINS} | {
    "Ellipsis": Ellipsis,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "isinstance": _isinstance,
    "super": _Super,
}


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: "Sandbox", real: dict[str, Any]) -> None:
        super().__init__(__builtins__=_BUILTINS)
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> Any:
        if name not in self._real:
            raise KeyError(name)  # Python goes on to the builtins
        return self._sandbox.from_namespace(self._real, name)


class Sandbox:
    """A subclass says what becomes of tensors and of the calls that make them."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.graph = fx.Graph(tracer_cls=Tracer)

    def tensor(self, tensor: Tensor, owner: nn.Module | None = None, name: str = "") -> Value:
        raise NotImplementedError

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, MethodType):
            return self.call(target.__func__, (self.admit(target.__self__), *args), kwargs)
        if isinstance(target, functools.partial):
            given = self.admit(target.keywords)
            return self.admit(target.func)(*self.admit(target.args), *args, **{**given, **kwargs})
        if isinstance(target, type) and is_named_tuple(target):
            return target(*args, **kwargs)
        return self.run(target, args, kwargs) if isinstance(target, FunctionType) else refuse()

    def run(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_safe, tests_none, has_try = _screen(function.__code__)
        if not is_safe:
            refuse()
        if tests_none:
            self.guards.notes.append(Note.NONE_TEST)
        cells = tuple(CellType(self._from_cell(cell)) for cell in function.__closure__ or ())
        namespace = _Globals(self, function.__globals__)
        twin = FunctionType(function.__code__, namespace, closure=cells)
        twin.__defaults__ = self.admit(function.__defaults__)
        twin.__kwdefaults__ = dict(self.admit(tuple((function.__kwdefaults__ or {}).items())))
        count = len(self.graph.nodes)
        result = twin(*args, **kwargs)
        # A graph could not catch what its ops raise.
        return refuse() if has_try and len(self.graph.nodes) > count else result

    def admit(self, value: Any) -> Any:
        """What the sandboxed code gets in place of a real object."""
        cls = type(value)
        if cls in (*CONSTANTS, range, slice) or is_a(value, (numbers.Number, enum.Enum)):
            return value
        if any(value is safe for safe in _SAFE_CALLABLES):
            return value
        if is_a(value, Tensor):
            return self.tensor(value)
        if cls is tuple or is_named_tuple(cls):
            return getattr(cls, "_make", tuple)(map(self.admit, value))
        if cls not in (list, set, frozenset, dict, OrderedDict):
            return View(self, value)
        self.guards.contents(value)
        self.guards.notes.append(Note.SETTING)
        if is_a(value, dict):
            return immutable_dict(self.admit(tuple(value.items())))
        return (immutable_list if cls is list else frozenset)(map(self.admit, value))

    def _setting(self, value: Any) -> Any:
        self.guards.notes.append(Note.SETTING)
        return self.admit(value)

    def _code_or_setting(self, value: Any) -> Any:
        return self.admit(value) if is_a(value, _CODE) else self._setting(value)

    def _from_cell(self, cell: CellType) -> Any:
        self.guards.cell(cell)
        return self._code_or_setting(cell.cell_contents)

    def from_namespace(self, namespace: Mapping[str, Any], name: str) -> Any:
        value = self.guards.entry(namespace, name)
        if value is MISSING:
            refuse()
        is_fixed = namespace is vars(torch) or namespace is vars(math)  # as torch.float32 is
        return self.admit(value) if is_fixed else self._code_or_setting(value)

    def inherited(self, bases: tuple[type, ...], name: str) -> Any:
        found = (self.guards.entry(vars(base), name) for base in bases)
        return next((value for value in found if value is not MISSING), MISSING)

    def read(self, target: Any, name: str) -> Any:
        """`getattr`, in the order of Python's own search and then of `nn.Module`'s."""
        if type(target) is ModuleType:
            return self.from_namespace(vars(target), name)
        if isinstance(target, type):
            found = self.inherited(target.__mro__, name)
            return (
                self.admit(found) if is_a(found, FunctionType) else self.bind(target, name, found)
            )
        cls = self.guards.class_of(target)
        fallback = getattr(cls, "__getattr__", None)
        if is_a(cls.__getattribute__, FunctionType) or fallback not in (
            None,
            nn.Module.__getattr__,
        ):
            refuse()
        own = getattr(target, "__dict__", {})
        if is_a(own.get(name), Tensor) and fallback:
            self.guards.presence(own, name)
            self.guards.notes.append(Note.NEEDS_MODEL)
            return self.tensor(own[name], target, name)
        for kind in ("_modules", "_parameters", "_buffers") if fallback else ():
            if name in own[kind] and name not in own and not hasattr(cls, name):
                return self._registered(target, self.guards.entry(own, kind), name)
        value = self.guards.entry(own, name)
        if value is not MISSING and not hasattr(type(getattr(cls, name, None)), "__set__"):
            return self._setting(value)
        found = self.inherited(cls.__mro__, name)
        if found is not MISSING:
            return self.bind(target, name, found)
        if hasattr(target, name):
            refuse()
        for kind in ("_modules", "_parameters", "_buffers") if fallback else ():
            self.guards.entry(own[kind], name)
        self.guards.notes.append(Note.SETTING)
        raise AttributeError(name)

    def _registered(self, module: nn.Module, members: dict[str, Any], name: str) -> Any:
        if is_a(members[name], Tensor):
            self.guards.presence(members, name)
            return self.tensor(members[name], module, name)
        member = self.guards.entry(members, name)
        return self._setting(None) if member is None else View(self, member)

    def bind(self, target: Any, name: str, found: Any) -> Any:
        """What the target's class attribute `found` is to the target."""
        if isinstance(found, property):
            return self.call(found.fget, (View(self, target),), {})
        if isinstance(found, staticmethod):
            return self.admit(found.__func__)
        if isinstance(found, classmethod):
            return self.admit(found.__get__(None, target if is_a(target, type) else type(target)))
        if not isinstance(found, FunctionType):
            is_descriptor = hasattr(type(found), "__get__")
            return refuse() if found is MISSING or is_descriptor else self._setting(found)
        if name in _READERS and found.__module__.startswith("torch.nn.modules."):
            return functools.partial(self._read_container, target, found)
        return self.admit(MethodType(found, target))

    def _read_container(self, container: nn.Module, method: FunctionType, *args: Any) -> Any:
        for kind in ("_modules", "_parameters"):
            self.guards.contents(self.guards.entry(vars(container), kind))
        result = method(container, *args)
        if method.__name__ in ("__len__", "__getitem__", "__contains__"):
            return self.admit(result)
        members = self.admit(tuple(result))
        return members if method.__name__ in ("keys", "values", "items") else iter(members)
