"""Finds the lengths at which a model's Python code takes another branch.

The model runs with Free numbers for the sizes of its signals. Each comparison leaves a guard, and
solving the guards gives lengths at which they come out the other way.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import linecache
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dilconv._stream.formulas import (
    COMPARISONS,
    FUNCTIONS,
    Formula,
    Free,
    Known,
    Listener,
    combined,
    free,
    plain,
)
from dilconv._stream.graph import LONGEST, Cut, NotStreamable

_LONGEST_PERIOD = 1 << 22
_COMMON_PERIOD = 1 << 18  # beyond which guards are not solved together

_SIZE_READERS = {"size", "sym_size", "numel", "sym_numel", "nelement", "shape", "len"}
_VALUE_READERS = {"bool", "item", "int", "float", "index", "tolist", "numpy", "equal"}
# What these give has the one value of their first argument, perhaps as an integer.
_KEEPS_VALUE = {"tensor", "as_tensor", "scalar_tensor", "to", "long", "int", "float", "double"}
_KEEPS_VALUE |= {"type_as", "type", "clone", "detach", "cpu", "max", "min", "amax", "amin", "all"}
_KEEPS_VALUE |= {"any", "getitem", "view", "reshape", "squeeze", "unsqueeze", "expand", "repeat"}
_SYNONYMS = {"div": "truediv", "true_divide": "truediv", "rdiv": "rtruediv", "remainder": "mod"}
_SYNONYMS |= {"floor_divide": "floordiv", "max": "maximum", "min": "minimum"}

_shadowing = threading.RLock()


class Guard(NamedTuple):
    key: tuple[Any, ...]  # the instruction, and how often it has run
    place: str
    condition: Formula
    outcome: bool


def _caller() -> FrameType:
    """The code that asked, past this package's frames and the wrappers of tensor methods."""
    frame = sys._getframe(1)
    wrappers = __name__, Free.__module__, "torch.overrides", Tensor.split.__module__, "torch._ops"
    while frame.f_back and frame.f_globals.get("__name__") in wrappers:
        frame = frame.f_back
    return frame


def _shadow(original: type, convert: Callable[[Any], Any]) -> type:
    """Stands for `int` or `float` in one module, and lets a Free number stay one."""

    class Shadow(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            x = arguments[0] if len(arguments) == 1 else None
            x = x.item() if isinstance(x, Tensor) else x
            return convert(x) if isinstance(x, Free) else original(*arguments, **keywords)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return Shadow(original.__name__, (original,), {"original": original})


_SHADOWS = {
    "int": _shadow(int, math.trunc),
    "float": _shadow(float, lambda x: x * 1.0),
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) and x.dim() else builtins.len(x),
}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _without_free(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(plain, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _without_free(item) for key, item in value.items()}
    if type(value) in (list, tuple, torch.Size):
        return type(value)(map(_without_free, value))
    return plain(value)


class Watcher(TorchFunctionMode, Listener):
    """For one run. `size_formula` gives None for a size that does not follow the length."""

    def __init__(
        self, size_formula: Callable[[int], Formula | None], shadowed: dict[tuple[int, str], Any]
    ) -> None:
        """`shadowed` has the globals of each module that needs a shadow. The run may add more."""
        super().__init__()
        self.guards: list[Guard] = []
        self.far_cuts: set[Cut] = set()  # that end at a plain number, near or past the signal's end
        self.layer: Callable[[], str] = str
        self.is_signal: Callable[[Tensor], bool] = bool
        self._size_formula, self._shadowed = size_formula, shadowed
        self._in_force = set(shadowed)
        self._counts = collections.Counter[Any]()
        # Tensors whose values follow the length, with the formula if all elements have the same.
        self._tensors: dict[int, tuple[Tensor, Formula | None]] = {}
        self._in_numpy: tuple[Any, int] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _shadowing, contextlib.ExitStack() as stack:
            for (_, name), names in list(self._shadowed.items()):
                if name not in names:
                    names[name] = _SHADOWS[name]
                    stack.callback(names.pop, name)
            with self:
                yield

    def _place(self, frame: FrameType) -> str:
        file = os.path.basename(frame.f_code.co_filename)
        return f"{self.layer()}: line {frame.f_lineno} of {file}"

    def decide(self, condition: Formula, outcome: bool) -> bool:
        frame = _caller()
        self._counts[site := (frame.f_code, frame.f_lasti)] += 1
        self.guards.append(
            Guard((*site, self._counts[site]), self._place(frame), condition, outcome)
        )
        return outcome

    def escape(self, number: Free | None, way: str) -> None:
        frame = _caller()
        key, site = (id(frame.f_globals), way), (frame.f_code, frame.f_lasti)
        if way == "array":  # what it becomes is a constant, and those are compared
            self._in_numpy = site
        elif site == self._in_numpy:
            return
        elif way in _SHADOWS and key not in self._in_force:
            self._shadowed[key] = frame.f_globals
        elif number is not None and way in ("index", "int"):
            self.decide(combined("eq", number.formula, float(number.value)), True)
        elif way != "len":
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if not line.lstrip().startswith("assert"):  # which can only stop the model
                raise NotStreamable(
                    f"cannot stream {self._place(frame)} computes from the input's length in a way "
                    "that a stream cannot follow. Use arithmetic, rounding and comparisons"
                )

    def _sizes(self, name: str, x: Tensor, result: Any) -> Any:
        module = _caller().f_globals.get("__name__") or ""
        # The layers of these two branch only as their ops do.
        if isinstance(x, torch.nn.Parameter) or module.partition(".")[0] in ("torch", "dilconv"):
            return result

        def size(value: int) -> Any:
            formula = self._size_formula(value)
            return value if formula is None else free(value, formula, self)

        if name == "len":
            if isinstance(size(result), Free):
                self.escape(None, "len")
            return result
        if name.endswith(("numel", "nelement")):
            return math.prod(map(size, x.shape))
        return size(result) if isinstance(result, int) else torch.Size(map(size, result))

    def _note_cuts(self, x: Tensor, index: Any) -> None:
        """Indexing makes no op of a slice that takes everything, so no trace would show it."""
        items = [i for i in (index if type(index) is tuple else [index]) if i is not None]
        for place, item in enumerate(items):
            if isinstance(item, slice) and type(item.stop) is int and item.stop < LONGEST:
                from_back = any(earlier is ... for earlier in items[:place])
                axis = place + (x.dim() - len(items)) * from_back
                if 4 * item.stop > x.shape[axis] and self._size_formula(x.shape[axis]):
                    self.far_cuts.add(Cut(self.layer(), axis, plain(item.start), item.stop, 1))

    def _formula(self, x: Any) -> Formula | float | None:
        """Of something that has one value."""
        if isinstance(x, Free):
            return x.formula
        if isinstance(x, list | tuple):
            formulas = {self._formula(item) for item in x}
            return formulas.pop() if len(formulas) == 1 else None
        if id(x) in self._tensors:
            return self._tensors[id(x)][1]
        is_number = x.numel() == 1 and not x.is_complex() if isinstance(x, Tensor) else False
        return float(x) if is_number or isinstance(x, int | float) else None

    def _result_formula(self, name: str, arguments: Sequence[Any], keywords: Any) -> Formula | None:
        operands = [self._formula(x) for x in arguments]
        if name in ("full", "new_tensor", "new_full"):
            name, operands = "tensor", operands[-1:]
        if name in _KEEPS_VALUE and (len(operands) == 1 or name not in _SYNONYMS):
            return operands[0] if isinstance(operands[0], Formula) else None
        name, rounding = _SYNONYMS.get(name, name), keywords.get("rounding_mode")
        if name not in FUNCTIONS and name[1:] in FUNCTIONS:  # reflected, or in place
            name, operands = name[1:], operands[:: -1 if name[0] == "r" else 1]
        if name not in FUNCTIONS or None in operands or set(keywords) - {"rounding_mode"}:
            return None
        formula = combined(name, *operands)  # type: ignore[arg-type]
        return combined(rounding, formula) if rounding else formula

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(_leaves((args, kwargs)))
        has_free = any(isinstance(x, Free) for x in given)
        plain_args, plain_kwargs = _without_free((args, kwargs)) if has_free else (args, kwargs)
        result = func(*plain_args, **plain_kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = name.partition(".")[0].strip("_")
        if name in _SIZE_READERS:
            return self._sizes(name, args[0], result)
        if name in ("getitem", "setitem") and self.is_signal(args[0]):
            self._note_cuts(*args[:2])
        if not has_free and not any(id(x) in self._tensors for x in given):
            return result
        if isinstance(result, Tensor):
            if any(self.is_signal(x) for x in [result, *given] if isinstance(x, Tensor)):
                self._tensors.pop(id(result), None)
            elif result is not args[0] or name not in _KEEPS_VALUE if args else True:
                formula = self._result_formula(name, args, kwargs)
                if formula and not result.is_floating_point() and name in _KEEPS_VALUE:
                    formula = combined("trunc", formula)
                self._tensors[id(result)] = result, formula
        elif name in _VALUE_READERS:
            return self._read(name, self._formula(args[0]), result)
        return result

    def _read(self, name: str, formula: Any, result: Any) -> Any:
        """Python takes the value of a tensor that follows the length."""
        if name == "numpy":
            return result
        if formula is None or name == "equal" or isinstance(result, list):
            self.escape(None, name + " of a tensor")
        elif isinstance(result, bool):
            is_comparison = formula.function in COMPARISONS.values()
            self.decide(formula if is_comparison else combined("ne", formula, 0.0), result)
        elif name in ("item", "tolist"):
            return free(result, formula, self)
        else:
            self.escape(free(result, formula, self), name)
        return result


def _windows(guards: Sequence[Guard], point: int, points: range) -> Iterator[Tensor]:
    """Stretches of points that hold every pattern of outcomes: one at each change, and one far."""
    for guard in guards:
        if guard.condition.period > _LONGEST_PERIOD:
            raise NotStreamable(
                f"cannot stream {guard.place} branches on a pattern in the input's length that is "
                f"longer than {_LONGEST_PERIOD} samples"
            )
    periods = [guard.condition.period for guard in guards]
    width = max(*periods, min(math.lcm(*periods), _COMMON_PERIOD)) + 1
    here, centres = torch.tensor([point], dtype=torch.float64), {point // width, points[0] // width}
    known: Known = {}
    for guard in guards:
        if rate := guard.condition.rate:
            left, right = (
                float(x.at(here, known)) if isinstance(x, Formula) else x
                for x in guard.condition.operands
            )
            if abs(crossing := point - (left - right) / rate) < points.stop:
                centres.add(int(crossing) // width)
    for block in sorted({centre + step for centre in centres for step in (-1, 0, 1, 2)}):
        start, stop = max(block * width, points.start), min((block + 1) * width, points.stop)
        if start < stop:
            yield torch.arange(start, stop, dtype=torch.float64)
    # For conditions that are not linear.
    yield (
        points[0]
        + torch.logspace(0, math.log2(len(points) - 1), 256, 2, dtype=torch.float64).floor()
    )


def other_ways(
    guards: Sequence[Guard], point: int, points: range, long: int, seen: set[Any]
) -> dict[int, str]:
    """For each outcome that is not yet `seen`: a point that leads there, and the guard's place.

    The guards are those of `point`. The nearest point from `long` on is taken, or else the last.
    """
    seen |= {(guard.key, guard.outcome) for guard in guards}
    best: dict[tuple[Any, bool], tuple[float, int, str]] = {}
    for window in _windows(guards, point, points) if guards else ():
        known: Known = {}
        distances = torch.where(window >= long, (window - point).abs(), 2 * points.stop - window)
        for key, place, condition, outcome in guards:
            parts = (condition.at(window, known) != 0) != outcome
            if (key, not outcome) not in seen:
                distance, index = distances.masked_fill(~parts, math.inf).min(0)
                found = float(distance), int(window[index]), place
                if found[0] < best.get((key, not outcome), (math.inf,))[0]:
                    best[key, not outcome] = found
            distances = distances.masked_fill(parts, math.inf)  # later guards are not reached
    seen.update(best)
    return {found: place for _, found, place in best.values()}
