"""Reductions, softmax and the norms that are not folded into convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dilconv._engine.rules.table import RULES, Type, known, require_computed, require_floats, rule
from dilconv._engine.steps import Value, apply, convert, fold, require, reshape


def _axes(x: Value, dim: Any) -> Sequence[int]:
    require_computed(x)
    require(x.rank, "it reduces a number")
    return [dim] if isinstance(dim, int) else dim or range(x.rank)


def _register_plain(name: str, reduction: str) -> None:
    @rule(name)
    def lower(self: Value, result: Type, dim: Any = None, **_: Any) -> Value:
        # An extreme of unrounded values could equal none of the rounded ones.
        (require_computed if reduction in ("sum", "mean") else require_floats)(result)
        return reshape(fold(reduction, self, _axes(self, dim)), result.shape)


def _register_extreme(name: str) -> None:
    @rule(f"arg{name}")
    def position(self: Value, dim: int | None, result: Type, **_: Any) -> Value:
        require_floats(self)
        self = reshape(self, [math.prod(self.shape)]) if dim is None else self
        return reshape(fold(f"arg{name}", self, _axes(self, dim)), result.shape)

    @rule(name)
    def extreme(self: Value, result: Any, dim: Any = None, other: Any = None, **_: Any) -> Any:
        if other is not None:
            return RULES[f"{name}imum"](result=result, self=self, other=other)
        if dim is None:
            return RULES[f"a{name}"](self, result)
        return [RULES[f"a{name}"](self, result[0], dim), position(self, dim, result[1])]


for _name, _reduction in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items():
    _register_plain(_name, _reduction)
for _name in ("max", "min"):
    _register_extreme(_name)


@rule("var_mean")
def _variance_and_mean(self: Value, result: list[Type], dim: Any, correction: Any, **_: Any) -> Any:
    axes = _axes(self, dim)
    mean = fold("mean", self, axes)
    free = apply(
        "subtract", math.prod(self.shape[a] for a in axes), 1 if correction is None else correction
    )
    variance = fold("sum", apply("square", self - mean), axes) / apply("relu", free)
    return [reshape(each, result[0].shape) for each in (variance, mean)]


@rule("var")
def _variance(result: Type, **given: Any) -> Value:
    return _variance_and_mean(result=[result], **given)[0]


@rule("std")
def _deviation(**given: Any) -> Value:
    return apply("sqrt", _variance(**given))


@rule("linalg_vector_norm")
def _norm(self: Value, ord: float, dim: Any, result: Type, **_: Any) -> Value:
    require(ord in (1, 2, math.inf), f"it is a norm of order {ord}")
    require_computed(result)
    if ord == 2:
        return reshape(
            apply("sqrt", fold("sum", apply("square", self), _axes(self, dim))), result.shape
        )
    return reshape(
        fold("sum" if ord == 1 else "max", apply("abs", self), _axes(self, dim)), result.shape
    )


@rule("_weight_norm_interface")
def _weight_norm(v: Value, g: Value, dim: int, result: list[Type]) -> list[Value]:
    axes = [axis for axis in _axes(v, None) if axis != dim % v.rank]
    require(axes, "it has one axis")
    norms = apply("sqrt", fold("sum", apply("square", v), axes))
    return [v * (reshape(g, norms.shape) / norms), reshape(norms, result[1].shape)]


@rule("_softmax")
def _softmax(self: Value, dim: int, **_: Any) -> Value:
    powers = apply("exp", self - fold("max", self, _axes(self, dim)))
    return powers / fold("sum", powers, [dim])


@rule("_log_softmax")
def _log_softmax(self: Value, dim: int, **_: Any) -> Value:
    lowered = self - fold("max", self, _axes(self, dim))
    return lowered - apply("log", fold("sum", apply("exp", lowered), [dim]))


@rule("native_layer_norm")
def _layer_norm(
    input: Value, normalized_shape: list[Any], weight: Any, bias: Any, eps: float, **_: Any
) -> list[Value | None]:
    require_computed(input, weight, bias)
    input, weight, bias = (x and convert(x, torch.float32) for x in (input, weight, bias))
    width = math.prod(normalized_shape)
    rows = reshape(input, [*input.shape[: -len(normalized_shape)], width])
    operands = [rows, *(each and reshape(each, [width]) for each in (weight, bias))]
    normed = Value("layer_norm", rows.shape, rows.dtype, operands, reals=[eps])
    return [reshape(normed, input.shape), None, None]


@rule("moments")
def _moments(input: Value, groups: int, per_sample: bool, result: Type) -> Value:
    require_computed(input)
    return Value("moments", result.shape, torch.float32, [input], known([groups, per_sample]))


@rule(*(f"adaptive_max_pool{rank}d" for rank in (2, 3)))
def _global_maximum(self: Value, output_size: list[int], **_: Any) -> list[Value | None]:
    require(set(output_size) == {1}, "it is an adaptive maximum with several results")
    require_floats(self)
    return [fold("max", self, _axes(self, range(-len(output_size), 0))), None]
