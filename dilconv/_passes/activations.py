"""Recognises the activations that the kernels have, however they are spelled or decomposed.

A function of one tensor is put in a normal form: a polynomial whose variables are `x` and whatever
is not arithmetic, such as `erf(...)`. Two spellings of one formula get the same form.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from dilconv._ops.conv.activations import FUNCTIONS, PUBLIC
from dilconv._passes import nodes
from dilconv._passes.affine import Step, accumulator, is_per_channel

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


def _softplus(x: Formula, beta: Any = 1, threshold: Any = 20) -> Formula:
    return _call("softplus", x, beta, threshold)


def _power(x: Formula, exponent: Formula) -> Formula:
    powers = {str(_formula(2)): x * x, str(_formula(3)): x * x * x}
    return powers[str(exponent)]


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
    "gelu_tanh": lambda x: (
        x * 0.5 * (_call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    ),
    "softplus": _softplus,
    "mish": lambda x: x * _call("tanh", _softplus(x)),
    "pow": _power,
}
_X = Formula({("x",): 1})
_BY_FORM = {
    str(_OPS[name](_X)): name for name in FUNCTIONS if name in _OPS and name != "leaky_relu"
}


class Activation(NamedTuple):
    name: str
    slope: float
    source: fx.Node
    result: fx.Node
    interior: set[fx.Node]  # the nodes in between, which nothing else reads
    slopes: Any = None  # a PReLU's, or Snake's frequencies, for each channel or for all
    gain: Any = None  # the step that scales Snake's square


def _is_spelling(node: fx.Node) -> bool:
    if not isinstance(nodes.value(node), Tensor):
        return False
    if nodes.name(node) == "gelu":
        return True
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
    name = nodes.name(node)
    rule: Any = _OPS.get(
        "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name, lambda same: same
    )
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
    if (name := _BY_FORM.get(str(form))) and (name in PUBLIC or nodes.value(source).is_cpu):
        return Activation(name, 0.0, source, result, interior)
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


def _prelu(result: Any) -> Activation | None:
    if nodes.name(result) != "_prelu_kernel" or not nodes.alike(result, result.args[0]):
        return None
    source, slopes = result.args
    fits = nodes.value(result).is_cpu and is_per_channel(slopes, nodes.value(result))
    return Activation("leaky_relu", 0.0, source, result, set(), slopes) if fits else None


def _operand_pairs(node: Any, name: str) -> list[tuple[Any, Any]]:
    is_plain = nodes.name(node) == name and len(node.args) == 2 and not node.kwargs
    return [node.args, node.args[::-1]][: 1 if name == "div" else 2] if is_plain else []


def _snake(result: Any) -> Activation | None:
    """`x + gain * sin(frequency * x) ** 2`."""
    for source, term in _operand_pairs(result, "add"):
        for square, gain in _operand_pairs(term, "mul") + _operand_pairs(term, "div"):
            sine = nodes.squared(square)
            if nodes.name(sine) != "sin" or not nodes.alike(source, result):
                continue
            interior = {term, square, sine, sine.args[0]}
            for x, frequency in _operand_pairs(sine.args[0], "mul"):
                operands = (
                    isinstance(n, fx.Node) and is_per_channel(n, nodes.value(result))
                    for n in (frequency, gain)
                )
                if x is source and all(operands) and all(len(n.users) == 1 for n in interior):
                    step = Step(getattr(nodes.aten, nodes.name(term)), gain)
                    return Activation("snake", 0.0, source, result, interior, frequency, step)
    return None


def after(source: fx.Node) -> Activation | None:
    """The longest activation that is all that reads `source`, and that an epilogue can take."""
    prelu = _prelu(nodes.sole_reader(source))
    if prelu and prelu.source is source and nodes.static(nodes.value(prelu.slopes).numel()) == 1:
        return prelu
    for result in reversed(_nearby(source, lambda node: filter(_is_spelling, node.users))):
        found = _between(source, result)
        if found and set(source.users) <= {result, *found.interior}:
            return found
    return None


def before(result: fx.Node) -> Activation | None:
    """The longest activation that gives `result`."""
    if nodes.static(nodes.value(result).shape[1]) is not None and (
        found := _prelu(result) or _snake(result)
    ):
        return found
    sources = _nearby(result, lambda node: node.all_input_nodes if _is_spelling(node) else ())
    return next(filter(None, (_between(source, result) for source in sources)), None)
