"""Recognises the activations that the kernels have, however they are spelled or decomposed.

A function of one tensor is put in a normal form: a polynomial whose variables are `x` and whatever
is not arithmetic, such as `erf(...)`. Two spellings of one formula get the same form.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from dilconv._passes import nodes
from dilconv._passes.affine import accumulator

_MOST_NODES = 12  # in one spelling, casts included


class Formula:
    """Maps each product of variables to its coefficient."""

    def __init__(self, terms: dict[tuple[str, ...], float]) -> None:
        self.terms = {product: factor for product, factor in terms.items() if factor != 0}

    def __add__(self, other: Any) -> "Formula":
        mine, theirs = self.terms, _formula(other).terms
        return Formula({p: mine.get(p, 0) + theirs.get(p, 0) for p in {*mine, *theirs}})

    def __mul__(self, other: Any) -> "Formula":
        total = Formula({})
        for product, factor in _formula(other).terms.items():
            total += Formula(
                {tuple(sorted(p + product)): f * factor for p, f in self.terms.items()}
            )
        return total

    def __str__(self) -> str:
        """Coefficients are compared to float32's precision, in which models write constants."""
        return "+".join(f"{f:.7g}*{'*'.join(p)}" for p, f in sorted(self.terms.items()))


def _formula(term: Any) -> Formula:
    return term if isinstance(term, Formula) else Formula({(): float(term)})


def _call(function: str, *terms: Any) -> Formula:
    return Formula({(f"{function}({','.join(str(_formula(t)) for t in terms)})",): 1})


def _reciprocal(term: Formula) -> Formula:
    return _formula(1 / term.terms[()]) if list(term.terms) == [()] else _call("1/", term)


def _clamp(x: Formula, low: Any = None, high: Any = None) -> Formula:
    x = x if low is None else _call("max", x, low)
    return x if high is None else _call("min", x, high)


def _sigmoid(x: Formula) -> Formula:
    return _reciprocal(_call("exp", x * -1) + 1)


def _where(positive: Formula, then: Any, otherwise: Any) -> Formula:
    return positive * then + (positive * -1 + 1) * otherwise


def _hardsigmoid(x: Formula) -> Formula:
    return _clamp(x + 3, 0, 6) * (1 / 6)


def _elu(x: Formula, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Formula:
    return _where(_call(">", x, 0), x, _call("expm1", x * input_scale) * alpha) * scale


_OPS: dict[str, Callable[..., Formula]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a + b * -1,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a * _reciprocal(b),
    "neg": lambda a: a * -1,
    "reciprocal": _reciprocal,
    "exp": lambda x: _call("exp", x),
    "expm1": lambda x: _call("expm1", x),
    "erf": lambda x: _call("erf", x),
    "gt": lambda a, b: _call(">", a, b),
    "where": _where,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": lambda x, slope=0.01: _where(_call(">", x, 0), x, x * slope),
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "elu": _elu,
    "gelu": lambda x: x * 0.5 * (_call("erf", x * math.sqrt(0.5)) + 1),
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * _hardsigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": lambda x: _call("tanh", x),
}
_X = Formula({("x",): 1})
_FIXED = ("relu", "relu6", "elu", "gelu", "silu", "hardswish", "sigmoid", "tanh")
_BY_FORM = {str(_OPS[name](_X)): name for name in _FIXED}


class Activation(NamedTuple):
    name: str
    slope: float
    source: fx.Node
    result: fx.Node
    interior: set[fx.Node]  # the nodes in between, which nothing else reads


def _is_spelling(node: fx.Node) -> bool:
    if not isinstance(nodes.value(node), Tensor):
        return False
    if nodes.name(node) == "gelu":
        return nodes.arguments(node)["approximate"] == "none"
    return nodes.is_cast(node) or (nodes.name(node) in _OPS and not node.kwargs)


def _form(node: Any, known: dict[fx.Node, Formula], dtypes: tuple) -> Formula:
    """Raises LookupError if the node is more than a formula in those that are `known`."""
    if isinstance(node, int | float):
        return _formula(node)
    if node in known:
        return known[node]
    if len(known) > _MOST_NODES or not _is_spelling(node):
        raise LookupError(node)
    operands = node.args[:1] if nodes.is_cast(node) else node.args
    # A comparison is no number: a product with one would turn an infinity into NaN.
    tests = [i for i, operand in enumerate(operands) if nodes.name(operand) == "gt"]
    if tests != ([0] if nodes.name(node) == "where" else []):
        raise LookupError(node)
    if nodes.name(node) != "gt" and nodes.value(node).dtype not in dtypes:
        raise LookupError(node)
    terms = [None if operand is None else _form(operand, known, dtypes) for operand in operands]
    rule: Any = _OPS.get(nodes.name(node), lambda same: same)
    if nodes.name(node) in ("add", "sub") and len(terms) != 2:
        raise LookupError(node)
    known[node] = rule(*terms)
    return known[node]


def _between(source: fx.Node, result: fx.Node) -> Activation | None:
    if not nodes.alike(source, result):
        return None
    known, dtype = {source: _X}, nodes.value(source).dtype
    try:
        form = _form(result, known, (dtype, accumulator(dtype)))
    except LookupError:
        return None
    interior = set(known) - {source, result}
    if any(reader not in known for node in interior for reader in node.users):
        return None
    if str(form) in _BY_FORM:
        return Activation(_BY_FORM[str(form)], 0.0, source, result, interior)
    slope = form.terms.get(("x",), 0.0)
    if slope not in (0, 1) and str(form) == str(_OPS["leaky_relu"](_X, slope)):
        return Activation("leaky_relu", slope, source, result, interior)
    return None


def _nearby(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    """The nodes that `neighbours` leads to, in the graph's order."""
    found = [start]
    for node in found:
        if len(found) <= 2 * _MOST_NODES:
            found += [other for other in neighbours(node) if other not in found]
    return sorted(found[1:])


def after(source: fx.Node) -> Activation | None:
    """The longest activation that is all that reads `source`."""
    for result in reversed(_nearby(source, lambda node: filter(_is_spelling, node.users))):
        found = _between(source, result)
        if found and set(source.users) <= {result, *found.interior}:
            return found
    return None


def before(result: fx.Node) -> Activation | None:
    """The longest activation that gives `result`."""
    sources = _nearby(result, lambda node: node.all_input_nodes if _is_spelling(node) else ())
    return next(filter(None, (_between(source, result) for source in sources)), None)
