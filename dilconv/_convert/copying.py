"""A deep copy that also takes the models which `copy.deepcopy` refuses or leaves entangled."""

import copy
import functools
import weakref
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from dilconv._convert.conversion import Model, set_class

_IMMUTABLE = (type(None), int, float, complex, str, bytes, type)


class _DetachingCopies(TorchFunctionMode):
    """Hooks and pruning leave computed tensors on a model, which refuse to be copied."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _parts(value: Any) -> Iterable[Any] | None:
    """What a deep copy of the value would copy next, or None if it has no copy, like a lock."""
    if isinstance(value, nn.Module):
        return vars(value).values()
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, FunctionType) or hasattr(type(value), "__deepcopy__"):
        return ()
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return None
    return () if isinstance(recipe, str) else [*recipe[1:3], *(list(r or ()) for r in recipe[3:5])]


def _survey(model: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """By identity: the objects that the model holds, and those of them that have no copy."""
    held: dict[int, Any] = {}
    uncopyable: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if id(value) not in held and not isinstance(value, _IMMUTABLE):
            held[id(value)] = value
            parts = _parts(value)
            if parts is None:
                uncopyable[id(value)] = value
            pending += parts or ()
    return held, uncopyable


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class _Closures:
    """A deep copy shares functions, so a hook that closes over the model would serve the original.

    Each such function gets a twin over the copy. What else it closes over stays shared.
    """

    def __init__(self, held: dict[int, Any], memo: dict[int, Any]) -> None:
        self._held, self._memo = held, memo
        self._verdicts: dict[int, bool] = {}
        self._twins: list[tuple[FunctionType, FunctionType]] = []
        for value in held.values():
            if isinstance(value, FunctionType):
                self._refers_to_model(value)

    def _refers_to_model(self, value: Any) -> bool:
        if isinstance(value, FunctionType):
            if id(value) not in self._verdicts:
                self._verdicts[id(value)] = False  # a function may close over itself
                self._verdicts[id(value)] = self._make_twin(value)
            return self._verdicts[id(value)]
        parts: Iterable[Any]
        if isinstance(value, MethodType):
            parts = [value.__self__]
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, tuple):
            parts = value
        else:
            return id(value) in self._held
        return sum(map(self._refers_to_model, parts)) > 0  # visits every part, unlike any

    def _make_twin(self, function: FunctionType) -> bool:
        cells = function.__closure__ or ()
        fresh = [CellType() if self._refers_to_model(_content(c)) else c for c in cells]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not self._refers_to_model(defaults) and list(map(id, fresh)) == list(map(id, cells)):
            return False
        twin = FunctionType(function.__code__, function.__globals__, closure=tuple(fresh))
        functools.update_wrapper(twin, function)
        self._memo[id(function)] = twin
        self._twins.append((function, twin))
        return True

    def _counterpart(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo) if self._refers_to_model(value) else value

    def fill(self) -> None:
        """Points the twins at the copy, once there is one."""
        for function, twin in self._twins:
            for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
                if new is not old:
                    new.cell_contents = self._counterpart(old.cell_contents)
            twin.__defaults__ = tuple(map(self._counterpart, function.__defaults__ or ()))
            keywords = function.__kwdefaults__ or {}
            twin.__kwdefaults__ = {name: self._counterpart(v) for name, v in keywords.items()}


def independent_copy(model: Model) -> Model:
    held, memo = _survey(model)
    closures = _Closures(held, memo)
    with _DetachingCopies(), torch.no_grad():  # TorchScript copies a weight by cloning it
        twin = copy.deepcopy(model, memo)
        closures.fill()
    for module in twin.modules():
        for name, value in vars(module).items():  # as from a child to its parent
            if type(value) is weakref.ref and id(value()) in memo:
                vars(module)[name] = weakref.ref(memo[id(value())])
        if parametrize.is_parametrized(module):
            set_class(module, parametrize.type_before_parametrizations(module))
    return twin
