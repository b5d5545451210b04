"""Ops on each element. They compute in float32, so they take only integers that it cannot spoil."""

import math
from collections.abc import Callable
from typing import Any

import torch

from dilconv._engine import steps
from dilconv._engine.rules.table import RULES, Type, require_computed, rule
from dilconv._engine.steps import Value, apply, bound_of, require

EXACT = 1 << 24  # float32 holds every smaller integer


def _same(name: str) -> Callable[..., Value]:
    return lambda *operands: apply(name, *operands)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else apply("multiply", x, factor)


def _clamp(x: Value, least: Any = None, most: Any = None) -> Value:
    x = x if least is None else apply("maximum", x, least)
    return x if most is None else apply("minimum", x, most)


def where_positive(x: Any, then: Any, otherwise: Any) -> Value:
    return apply("select", apply("greater", x, 0), then, otherwise)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if (alpha, scale, input_scale) == (1, 1, 1):
        return apply("elu", x)
    return _scaled(where_positive(x, x, apply("expm1", _scaled(x, input_scale)) * alpha), scale)


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    if (beta, threshold) == (1, 20):
        return apply("softplus", x)
    curve = apply("log1p", apply("exp", x * beta)) / beta
    return apply("select", apply("greater", x * beta, threshold), x, curve)


def _power(x: Any, exponent: Any) -> Value:
    """ATen has the same special cases."""
    special: dict[Any, Callable[[], Value]] = {
        1: lambda: apply("none", x),
        2: lambda: apply("square", x),
        3: lambda: apply("square", x) * x,
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: apply("divide", 1, x),
    }
    return special.get(exponent, lambda: apply("power", x, exponent))()


def _divide(a: Any, b: Any, rounding: str | None = None) -> Value:
    require(rounding is None, "it rounds a quotient")
    return apply("divide", a, b)


def _round(x: Value, decimals: int = 0) -> Value:
    require(decimals == 0, "it rounds to decimals")
    return apply("round", x)


def _not(x: Any) -> Value:
    return apply("equal", x, 0)


def _nan_to_num(x: Value, nan: Any, highest: Any, lowest: Any) -> Value:
    largest = torch.finfo(torch.float32).max
    for infinity, given in ((math.inf, highest), (-math.inf, lowest)):
        finite = math.copysign(largest, infinity) if given is None else given
        x = apply("select", apply("equal", x, infinity), finite, x)
    return apply("select", apply("equal", x, x), x, nan or 0)


# Each takes the op's arguments in the order of its schema.
_FORMULAS: dict[str, Callable[..., Value]] = {
    **{
        name: _same(name)
        for name in ("relu", "relu6", "leaky_relu", "silu", "hardswish", "sigmoid")
    },
    **{
        name: _same(name) for name in ("tanh", "hardsigmoid", "mish", "abs", "sqrt", "rsqrt", "exp")
    },
    **{
        name: _same(name)
        for name in ("expm1", "log", "log1p", "sin", "cos", "erf", "floor", "sign")
    },
    **{name: _same(name) for name in ("maximum", "minimum", "atan2", "square")},
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": _same("minimum"),
    "sgn": _same("sign"),
    "hardtanh": lambda x, *limits: apply("relu6", x) if limits == (0, 6) else _clamp(x, *limits),
    "threshold": lambda x, limit, value: apply("select", apply("at_least", limit, x), value, x),
    "_prelu_kernel": _same("leaky_relu"),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "gelu": lambda x, approximate: apply("gelu" if approximate == "none" else "gelu_tanh", x),
    "softplus": _softplus,
    "add": lambda a, b, alpha=1: apply("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("subtract", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("subtract", b, _scaled(a, alpha)),
    "mul": _same("multiply"),
    "div": _divide,
    "addcmul": lambda a, b, c, value: apply("multiply_add", _scaled(b, value), c, a),
    "addcdiv": lambda a, b, c, value: a + _scaled(b, value) / c,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: apply("divide", 1, x),
    "pow": _power,
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "ceil": lambda x: apply("floor", x * -1) * -1,
    "round": _round,
    "nan_to_num": _nan_to_num,
    "where": _same("select"),
    "masked_fill": lambda x, mask, value: apply("select", mask, value, x),
}
_TESTS: dict[str, Callable[..., Value]] = {
    "gt": _same("greater"),
    "ge": _same("at_least"),
    "lt": lambda a, b: apply("greater", b, a),
    "le": lambda a, b: apply("at_least", b, a),
    "eq": _same("equal"),
    "ne": lambda a, b: _not(apply("equal", a, b)),
    "isnan": lambda x: _not(apply("equal", x, x)),
    "isinf": lambda x: apply("equal", apply("abs", x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), _not),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _not(_not(a) + _not(b))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _not(_not(a) * _not(b))),
}

# The largest result on integers, from the largest arguments.
_BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("add", "sub"), lambda a, b, alpha=1: a + b * alpha),
    "rsub": lambda a, b, alpha=1: b + a * alpha,
    "mul": lambda a, b: a * b,
    **dict.fromkeys(("maximum", "minimum"), max),
    "where": lambda _, a, b: max(a, b),
    "masked_fill": lambda x, _, value: max(x, value),
}


def _require_comparable(operands: list[Any]) -> None:
    tensors = [x for x in operands if isinstance(x, Value)]
    if all(x.dtype.is_floating_point for x in tensors):
        for x in tensors:
            require_computed(x)
            x.is_rounded = x.dtype in steps.HALVES
        return
    dtype, *others = {x.dtype for x in tensors}
    require(not others, "it compares integers with another type")
    limits = torch.iinfo(dtype)  # past which torch wraps a number around
    fits = all(limits.min <= n <= limits.max for n in operands if isinstance(n, int))
    # Rounding cannot take a large integer past a small one.
    is_small = len(operands) == 1 or min(map(bound_of, operands)) < EXACT
    require(fits and is_small, "it compares integers that may be large")


def register_formula(name: str, formula: Callable[..., Value], *, is_test: bool = False) -> None:
    def lower(result: Type, **given: Any) -> Value:
        if is_test:
            require(result.dtype == torch.bool, "it computes on integers")
            _require_comparable([*given.values()])
        elif result.dtype == torch.int64 and name in _BOUNDS:
            bound = _BOUNDS[name](*map(bound_of, given.values()))
            require(bound < EXACT, "it computes on integers that may be large")
            exact = steps.convert(formula(*given.values()), result.dtype)
            exact.bound = bound
            return exact
        else:
            require_computed(result)
        return formula(*given.values())

    RULES[name] = lower


for _table in (_FORMULAS, _TESTS):
    for _name, _formula in _table.items():
        register_formula(_name, _formula, is_test=_table is _TESTS)


@rule("glu")
def _glu(self: Value, dim: int, result: Type) -> Value:
    require_computed(result)
    half = result.shape[dim]
    return steps.narrow(self, dim, 0, half) * apply("sigmoid", steps.narrow(self, dim, half, half))


def as_dtype(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        require(x.dtype != torch.float64, "it has float64 values")
        return _not(_not(x))
    result = steps.convert(x, dtype)
    result.is_rounded = dtype in steps.HALVES
    return result


@rule("convert_element_type")
def _loose_cast(a: Value, result: Type, **_: Any) -> Value:
    """Only decompositions have it, between their own steps."""
    return (as_dtype if result.dtype == torch.bool else steps.convert)(a, result.dtype)


@rule("_to_copy")
def _cast(result: Type, **given: Any) -> Value:
    return as_dtype(next(iter(given.values())), result.dtype)


@rule("copy")
def _copy(src: Value, result: Type, **_: Any) -> Value:
    return steps.expand(as_dtype(src, result.dtype), result.shape)


for _name, _default in {"zeros": 0, "ones": 1, "empty": 0, "full": None}.items():

    @rule(_name, f"{_name}_like", f"new_{_name}")
    def _filled(result: Type, fill_value: Any = _default, **_: Any) -> Value:
        return steps.filled(fill_value, *result)


@rule("fill", "scalar_tensor")
def _fill(result: Type, value: Any = None, s: Any = None, **_: Any) -> Value:
    number = s if value is None else value
    return _copy(number, result) if isinstance(number, Value) else steps.filled(number, *result)


@rule("arange")
def _arange(result: Type, start: Any = 0, step: Any = 1, **_: Any) -> Value:
    require(step == 1 and not isinstance(start, float), "it does not count in ones")
    return steps.convert(steps.count(start, result.shape[0]), result.dtype)
