"""Fourier transforms and complex arithmetic. A complex value has a first axis for its two parts."""

import dataclasses
import math
from typing import Any

import sympy
import torch

from dilconv._engine import steps
from dilconv._engine.rules.table import RULES, Type, known, require_floats
from dilconv._engine.steps import Value, apply, concatenate, narrow, permute, require, reshape
from dilconv._runtime.library import native

VIEWS = {"view_as_real", "view_as_complex", "_conj"}
TRANSFORMS = {"stft", "istft"}
# They treat the two parts alike.
_LINEAR = {"alias", "detach", "clone", "view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
_LINEAR |= {"expand", "permute", "transpose", "t", "slice", "select", "flip", "roll", "unfold"}
_LINEAR |= {"repeat", "cat", "stack", "slice_scatter", "select_scatter", "constant_pad_nd", "copy"}
_LINEAR |= {"neg", "add", "sub", "rsub", "where", "masked_fill", "sum", "mean", "_to_copy", "fill"}
_LINEAR |= {"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "scalar_tensor"}
_OPERANDS = {"self", "other", "tensors", "value", "src", "s"}


@dataclasses.dataclass
class Complex:
    parts: Value


def _moved(x: Value, source: int, target: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(target % x.rank, axes.pop(source))
    return permute(x, axes)


def from_pairs(x: Value) -> Value:
    return _moved(x, -1, 0)


def to_pairs(x: Value) -> Value:
    return _moved(x, 0, -1)


def _part(x: Any, which: int) -> Any:
    if isinstance(x, list):
        return [_part(item, which) for item in x]
    if isinstance(x, Complex):
        return reshape(narrow(x.parts, 0, which, 1), x.parts.shape[1:])
    if isinstance(x, Value):
        return steps.filled(0.0, x.shape) if which else x
    require(isinstance(x, int | float | complex), "it takes a number that is computed from sizes")
    return float(x.imag if which else x.real)


def _parts(x: Any) -> tuple[Any, Any]:
    return _part(x, 0), _part(x, 1)


def _joined(real: Value, imaginary: Value, shape: Any) -> Value:
    return concatenate([reshape(steps.expand(x, shape), (1, *shape)) for x in (real, imaginary)], 0)


def _size(real: Any, imaginary: Any) -> Value:
    """Through the ratio of the parts, since their squares may leave the type's range."""
    sides = apply("abs", real), apply("abs", imaginary)
    long, short = apply("maximum", *sides), apply("minimum", *sides)
    ratio = apply("select", apply("equal", short, long), 1, short / long)
    return apply("sqrt", apply("multiply_add", ratio, ratio, 1)) * long


def _product(left: tuple[Any, Any], right: tuple[Any, Any]) -> tuple[Value, Value]:
    (a, b), (c, d) = left, right
    ac, bd, ad, bc = (apply("multiply", *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return ac - bd, ad + bc


def _arithmetic(name: str, x: Any, other: Any) -> tuple[Value, Value]:
    if name == "mul" and not isinstance(x, Complex | complex):
        x, other = other, x
    if not isinstance(other, Complex | complex):
        function = "multiply" if name == "mul" else "divide"
        return apply(function, _part(x, 0), other), apply(function, _part(x, 1), other)
    if name == "mul":
        return _product(_parts(x), _parts(other))
    size, (c, d) = _size(*_parts(other)), _parts(other)
    real, imaginary = _product(_parts(x), (apply("divide", c, size), apply("divide", d, size) * -1))
    return real / size, imaginary / size


def _of_elements(name: str, given: dict[str, Any]) -> Any:
    """A value, or the two parts of a complex one."""
    x = given.get("self")
    if name == "complex":
        return given["real"], given["imag"]
    if name == "polar":
        return tuple(apply(f, given["angle"]) * given["abs"] for f in ("cos", "sin"))
    if name in ("mul", "div") and not given.get("rounding_mode"):
        return _arithmetic(name, x, given["other"])
    require(isinstance(x, Complex), "it has no native step for complex values")
    real, imaginary = _parts(x)
    if name == "reciprocal":
        return _arithmetic("div", 1, x)
    if name == "pow" and given["exponent"] == 2:
        return _arithmetic("mul", x, x)
    if name == "abs":
        return _size(real, imaginary)
    if name == "angle":
        return apply("atan2", imaginary, real)
    if name in ("_conj", "conj_physical", "_conj_physical"):
        return real, imaginary * -1
    require(name == "exp", "it has no native step for complex values")
    return _of_elements("polar", {"abs": apply("exp", real), "angle": imaginary})


def _transformed(x: Value, size: Any, scale: float, *, inverse: bool) -> Value:
    """Along the last axis. `scale` is a power of the size."""
    require(native.takes_fourier_size(*known([size])), f"its size {size} is too large or too prime")
    require_floats(x)
    bins = size // 2 + 1
    if inverse:
        x = _moved(narrow(x, -1, 0, bins), 0, -2)
        y = Value(
            "fourier", (*x.shape[:-2], size), x.dtype, [reshape(x, (*x.shape[:-2], 2 * bins))]
        )
    else:
        y = Value("fourier", (*x.shape[:-1], 2 * bins), x.dtype, [x])
    y.numbers = size, inverse
    y = y * size**scale if scale else y
    return y if inverse else _moved(reshape(y, (*y.shape[:-1], 2, bins)), -2, 0)


def _fft(name: str, given: dict[str, Any]) -> Value:
    require(len(given["dim"]) == 1, "it transforms several axes")
    x, (axis,), scale = given["self"], given["dim"], -given["normalization"] / 2
    if name == "_fft_c2r":
        size = given["last_dim_size"]
        y = _transformed(_moved(x.parts, axis + 1, -1), size, scale, inverse=True)
        return _moved(y, -1, axis)
    require(given.get("onesided"), "it gives both sides of a spectrum")
    y = _transformed(_moved(x, axis, -1), x.shape[axis], scale, inverse=False)
    return _moved(y, -1, axis + 1)


def _padded(x: Value, *sides: Any) -> Value:
    return RULES["constant_pad_nd"](x, sides, 0.0, Type((), x.dtype))


def _framing(given: dict[str, Any]) -> tuple[int, int, Value]:
    """The size of a frame, the hop, and the window at that size."""
    size, hop, length = known([given[name] or 0 for name in ("n_fft", "hop_length", "win_length")])
    length = length or size
    window = given["window"] or steps.filled(1.0, (length,))
    require(isinstance(window, Value), "its window is complex")
    before = (size - length) // 2
    return size, hop or size // 4, _padded(window, before, size - length - before)


def _stft(given: dict[str, Any]) -> Value:
    x, (size, hop, window) = given["self"], _framing(given)
    require(isinstance(x, Value) and given["onesided"] is not False, "it gives both sides")
    require(not given.get("center") and not given.get("align_to_window"), "it pads by itself")
    shape = (*x.shape[:-1], (x.shape[-1] - size) // hop + 1, size)
    frames = RULES["unfold"](x, -1, size, hop, Type(shape, x.dtype)) * window
    y = _moved(_transformed(frames, size, -0.5 * given["normalized"], inverse=False), -1, -2)
    return y if given["return_complex"] else to_pairs(y)


def _overlapped(frames: Value, hop: int) -> Value:
    """The last two axes, laid `hop` apart and summed."""
    count = math.ceil(frames.shape[-1] / hop)
    frames = _padded(frames, 0, count * hop - frames.shape[-1])
    parts = [
        _padded(narrow(frames, -1, i * hop, hop), 0, 0, i, count - 1 - i) for i in range(count)
    ]
    total = sum(parts[1:], parts[0])
    return reshape(total, (*total.shape[:-2], total.shape[-2] * hop))


def _istft(given: dict[str, Any], result: Type) -> Value:
    require_floats(result)
    x, (size, hop, window) = given["self"].parts, _framing(given)
    scale = -0.5 if given["normalized"] else -1
    frames = _transformed(_moved(x, -1, -2), size, scale, inverse=True) * window
    squares = steps.expand(apply("square", window), frames.shape[-2:])
    cover = _overlapped(squares, hop)
    # Where torch raises for windows that leave a gap, a step can only give NaN.
    y = _overlapped(frames, hop) / apply("select", apply("at_least", cover, 1e-11), cover, math.nan)
    start, length = size // 2 * given["center"], result.shape[-1]
    kept = sympy.Min(length, size + hop * (x.shape[-1] - 1) - start)
    kept = int(kept) if kept.is_Integer else kept
    return _padded(narrow(y, -1, start, kept), 0, length - kept)


def lower(name: str, result: Any, given: dict[str, Any]) -> Value:
    """A transform, or an op with a `Complex` argument or a complex result."""
    require(isinstance(result, Type), "it has no native step for complex values")
    if name == "view_as_real":
        return to_pairs(given["self"].parts)
    if name == "view_as_complex":
        return from_pairs(given["self"])
    if name in TRANSFORMS:
        return _stft(given) if name == "stft" else _istft(given, result)
    if name in ("_fft_r2c", "_fft_c2r"):
        return _fft(name, given)
    if name in _LINEAR and result.dtype.is_complex and not isinstance(given.get("alpha"), complex):
        real, operands = Type(result.shape, torch.float32), _OPERANDS & set(given)
        halves = [given | {key: _part(given[key], which) for key in operands} for which in (0, 1)]
        y: Any = [RULES[name](result=real, **half) for half in halves]
    else:
        y = _of_elements(name, given)
    return _joined(y[0], y[1], result.shape) if result.dtype.is_complex else y
