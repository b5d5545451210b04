"""Writes sizes, as torch's tracers express them, in the engine's rules on its inputs' shapes."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import sympy

from dilconv._engine.steps import Size, UnsupportedError, require

_KINDS = ("number", "of_input", "add", "multiply", "floor_divide", "minimum", "maximum", "scale")
_FOLDED = {"Add": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum"}
_LARGEST = (1 << 40) - 1


def bits(real: float) -> int:
    return struct.unpack("q", struct.pack("d", real))[0]


def linear_symbol(size: Size) -> Any:
    """The symbol `s` of a size `a * s + b`, which that size then determines. Else None."""
    symbols = getattr(size, "free_symbols", ())
    if len(symbols) != 1:
        return None
    term = size.as_coeff_Add()[1]
    factor, symbol = term.as_coeff_Mul()
    return symbol if symbol.is_Symbol and factor.is_Integer and factor > 0 else None


class Sizes:
    """Numbers each distinct rule. Without shapes it only checks that an expression has rules."""

    def __init__(self, input_shapes: Sequence[Sequence[Size]] | None = None) -> None:
        self.rules: dict[tuple[int, int, int], int] = {}
        self._checks_only = input_shapes is None
        self._known: dict[Any, int] = {}
        for number, shape in enumerate(input_shapes or ()):
            for axis, size in enumerate(shape):
                if (symbol := linear_symbol(size)) is not None and symbol not in self._known:
                    offset, factor = size.as_coeff_Add()[0], size.coeff(symbol)
                    shifted = self._rule("add", self._rule("of_input", number, axis), self(-offset))
                    self._known[symbol] = self._rule("floor_divide", shifted, self(factor))

    def _rule(self, kind: str, a: int, b: int = 0) -> int:
        return self.rules.setdefault((_KINDS.index(kind), a, b), len(self.rules))

    def __call__(self, size: Size) -> int:
        if size not in self._known:
            self._known[size] = self._written(size)
        return self._known[size]

    def _written(self, size: Size) -> int:
        if isinstance(size, int) or size.is_Integer:
            require(abs(size) <= _LARGEST, f"the size {size} is too large")
            return self._rule("number", int(size))
        kind, args = type(size).__name__, size.args
        if size.is_Symbol and size.is_integer and self._checks_only:
            return 0
        if kind in _FOLDED:
            return functools.reduce(functools.partial(self._rule, _FOLDED[kind]), map(self, args))
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and 1 < args[1] <= 8:
            return functools.reduce(
                functools.partial(self._rule, "multiply"), [self(args[0])] * args[1]
            )
        if kind in ("FloorDiv", "CleanDiv"):
            return self._quotient(*args)
        if kind in ("Mod", "PythonMod"):
            return self._rule(
                "add", self(args[0]), self._rule("multiply", self._quotient(*args), self(-args[1]))
            )
        if kind == "floor":
            return self._quotient(*args[0].as_numer_denom())
        if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
            return self._rounded(kind, args[0])
        raise UnsupportedError(f"the engine cannot compute the size {size}")

    def _quotient(self, numerator: Any, divisor: Any) -> int:
        # Only requirements are written unchecked, and the engine refuses inputs that fail this.
        is_safe = divisor.is_nonnegative or not self._checks_only
        require(is_safe, f"the divisor {divisor} of a size may be negative")
        return self._rule("floor_divide", self(numerator), self(divisor))

    def _rounded(self, kind: str, real: Any) -> int:
        factor, rest = real.as_coeff_Mul()
        if type(rest).__name__ == "ToFloat" and kind != "CeilToInt" and factor > 0:
            return self._rule("scale", self(rest.args[0]), bits(float(factor)))
        numerator, divisor = _fraction(real)
        floor = self._quotient(numerator, divisor)
        ceiling = self._quotient(numerator + divisor - 1, divisor)
        if kind == "TruncToInt":
            return self._rule("maximum", floor, self._rule("minimum", ceiling, self(0)))
        return floor if kind == "FloorToInt" else ceiling


def _fraction(real: Any) -> tuple[Any, Any]:
    """A quotient of integers, plus whole numbers, rounds in floating point as it does exactly."""
    offset, term = real.as_coeff_Add()
    kind = type(term).__name__
    require(
        offset == int(offset) and kind in ("IntTrueDiv", "ToFloat"),
        f"the engine cannot round {real}",
    )
    divisor = term.args[1] if kind == "IntTrueDiv" else sympy.Integer(1)
    return term.args[0] + int(offset) * divisor, divisor


def requirements(condition: Any) -> list[Size]:
    """The sizes that are all zero or more just when the condition holds."""
    if isinstance(condition, sympy.And):
        return [size for part in condition.args for size in requirements(part)]
    if condition in (True, sympy.true):
        return []
    require(condition.is_Relational, f"the engine cannot check that {condition}")
    excess = condition.lhs - condition.rhs
    return {
        ">=": [excess],
        ">": [excess - 1],
        "<=": [-excess],
        "<": [-excess - 1],
        "==": [excess, -excess],
        "!=": [sympy.Max(excess, -excess, evaluate=False) - 1],
    }[condition.rel_op]
