"""Fourier transforms and complex arithmetic, as the tracer records them: on real tensors."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._stream.graph import defaults_of
from dilconv._stream.spellings import Form, overlapped

aten = torch.ops.aten

# Besides those with complex arguments or results.
TRANSFORMS = {"stft", "istft"}
# They treat the two parts alike.
_LINEAR = {"cat", "stack", "flip", "roll", "sum", "mean", "cumsum", "repeat", "index_select"}
_LINEAR |= {"index", "neg", "add", "sub", "rsub", "where", "masked_fill", "unfold"}
_PRODUCTS = {"mul", "matmul", "mm", "bmm", "einsum"}
_OPERANDS = {"self", "other", "tensors", "value"}


@dataclasses.dataclass
class Complex:
    """A real tensor with one more axis, for the two parts."""

    pairs: Tensor


def _joined(real: Any, imaginary: Any) -> Complex:
    return Complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _part(x: Any, which: int) -> Any:
    if isinstance(x, list):
        return [_part(item, which) for item in x]
    if isinstance(x, Complex):
        return x.pairs.select(-1, which)
    if isinstance(x, Tensor):
        return torch.zeros_like(x) if which else x
    return x.imag if which else x.real


def _parts(x: Any) -> tuple[Any, Any]:
    """The imaginary part of something real is None."""
    return (_part(x, 0), _part(x, 1)) if isinstance(x, Complex | complex) else (x, None)


def _product(multiply: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Complex:
    (a, b), (c, d) = _parts(left), _parts(right)
    if b is None or d is None:
        return _joined(multiply(a, c), multiply(a, d) if b is None else multiply(b, c))
    return _joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _quotient(x: Any, divisor: Any) -> Complex:
    c, d = _parts(divisor)
    if isinstance(divisor, Complex):  # by its size twice, whose square may be out of range
        size = torch.hypot(c, d)
        x, c = _product(torch.mul, x, _joined(c / size, -d / size)), size
    elif d is not None:
        return _product(torch.mul, x, 1 / divisor)
    return _joined(_part(x, 0) / c, _part(x, 1) / c)


def _view(op: Any, name: str, arguments: dict[str, Any]) -> Tensor | None:
    """Of the pairs, so that writes go through it."""
    pairs = arguments["self"].pairs
    rank, given = pairs.dim() - 1, {**defaults_of(op), **arguments, "self": pairs}
    if name in ("view", "_unsafe_view", "_reshape_alias") and "size" in given:
        return pairs.view(*given["size"], 2)
    if name == "expand":
        return pairs.expand(*given["size"], 2)
    if name == "permute":
        return pairs.permute(*(axis % rank for axis in given["dims"]), rank)
    if name == "t":
        return pairs.transpose(0, max(rank - 1, 0))
    if name in ("slice", "select", "transpose", "squeeze", "unsqueeze", "alias", "detach"):
        count = rank + (name == "unsqueeze")
        for key in {"dim", "dim0", "dim1"} & set(given):
            axes = given[key]
            given[key] = axes % count if isinstance(axes, int) else [n % count for n in axes]
        return op(**given)
    return None


def _scaled(x: Tensor, normalization: int, size: int) -> Tensor:
    """ATen numbers its modes: by 1, by the size's root, and by the size."""
    return x * size ** (-normalization / 2) if normalization else x


def _spectrum(x: Tensor, normalization: int, onesided: bool, form: Form) -> Tensor:
    """Pairs, of the last axis."""
    size = x.shape[-1]
    given = {"self": x, "size": size, "inverse": False}
    pairs = form("fourier", given, (*x.shape[:-1], size // 2 + 1, 2), x.dtype)
    if not onesided and size > 2:
        mirrored = pairs[..., 1 : (size + 1) // 2, :].flip(-2)
        pairs = torch.cat([pairs, mirrored * torch.tensor([1, -1], dtype=x.dtype)], -2)
    return _scaled(pairs, normalization, size)


def _samples(pairs: Tensor, size: int, form: Form) -> Tensor:
    given = {"self": pairs[..., : size // 2 + 1, :], "size": size, "inverse": True}
    return form("fourier", given, (*pairs.shape[:-2], size), pairs.dtype)


def _fft(name: str, given: dict[str, Any], form: Form) -> Any:
    x, normalization = given["self"], given["normalization"]
    if len(given["dim"]) != 1:
        return None
    axis = given["dim"][0]
    if name == "_fft_r2c":
        pairs = _spectrum(x.movedim(axis, -1), normalization, given["onesided"], form)
    elif name == "_fft_c2r":
        size = given["last_dim_size"]
        samples = _samples(x.pairs.movedim(axis, -2), size, form)
        return _scaled(samples, normalization, size).movedim(-1, axis)
    else:  # swapping the parts before and after turns a transform into its inverse
        order = slice(None, None, 1 if given["forward"] else -1)
        (a, b), (c, d) = (
            _spectrum(part.movedim(axis, -1), normalization, False, form).unbind(-1)
            for part in _parts(x)[order]
        )
        pairs = torch.stack([a - d, b + c][order], -1)
    return Complex(pairs.movedim(-2, axis))


def _framing(given: dict[str, Any], dtype: torch.dtype) -> tuple[int, int, Tensor]:
    """The size of a frame, the hop, and the window at that size."""
    size, window = given["n_fft"], given["window"]
    length = given["win_length"] or size
    window = torch.ones(length, dtype=dtype) if window is None else window
    before = (size - length) // 2
    return size, given["hop_length"] or size // 4, F.pad(window, (before, size - length - before))


def _try_out(op: Any, given: dict[str, Any], like: Tensor) -> None:
    """Has torch check the arguments, on a short silence."""
    if type(given["window"]) in (Tensor, torch.nn.Parameter, type(None)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            op(**{**given, "self": like})


def _stft(op: Any, given: dict[str, Any], form: Form) -> Any:
    x = given["self"]
    if (
        isinstance(x, Complex)
        or isinstance(given["window"], Complex)
        or given.get("align_to_window")
    ):
        return None
    _try_out(op, given, torch.zeros((*[1] * (x.dim() - 1), given["n_fft"]), dtype=x.dtype))
    size, hop, window = _framing(given, x.dtype)
    if given.get("center"):
        x = F.pad(x.unsqueeze(-2), (size // 2, size // 2), given["pad_mode"]).squeeze(-2)
    frames = x.unfold(-1, size, hop) * window
    pairs = _spectrum(frames, int(given["normalized"]), given["onesided"] is not False, form)
    return Complex(pairs.transpose(-2, -3)) if given["return_complex"] else pairs.transpose(-2, -3)


def _istft(op: Any, given: dict[str, Any], form: Form) -> Tensor | None:
    x = given["self"]
    if (
        not isinstance(x, Complex)
        or isinstance(given["window"], Complex)
        or given["return_complex"]
    ):
        return None
    size, hop, window = _framing(given, x.pairs.dtype)
    count = x.pairs.shape[-2]
    shape = *x.pairs.shape[:-2], min(count, 2 * math.ceil(size / max(hop, 1)))
    _try_out(op, {**given, "length": None}, torch.zeros(shape, dtype=x.pairs.dtype.to_complex()))
    scale = size ** (-0.5 if given["normalized"] else -1)
    frames = _samples(x.pairs.transpose(-2, -3), size, form) * (window * scale)
    # The windows overlap less at either end, so their sum is a signal too.
    squares = form("expand", {"self": window.square()}, (count, size), window.dtype)
    y = (overlapped(frames, hop) / overlapped(squares, hop)).flatten(-2)
    start, total, length = size // 2 * given["center"], size + hop * (count - 1), given["length"]
    if length is None:
        return y[..., start : total - start]
    y = y[..., start:total]
    return F.pad(y, (0, length - y.shape[-1]))


def _of_elements(name: str, given: dict[str, Any]) -> Any:
    x = given.get("self")
    if name == "complex":
        return _joined(given["real"], given["imag"])
    if name == "polar":
        return _joined(given["abs"] * given["angle"].cos(), given["abs"] * given["angle"].sin())
    if name == "div" and not given.get("rounding_mode"):
        return _quotient(x, given["other"])
    if name == "_to_copy":
        dtype = given["dtype"] or given["self"].pairs.dtype.to_complex()
        if not dtype.is_complex:
            return None if dtype == torch.bool else _part(x, 0).to(dtype, copy=True)
        return _joined(*(_part(x, which).to(dtype.to_real()) for which in (0, 1)))
    if not isinstance(x, Complex):
        return None
    if name == "reciprocal":
        return _quotient(1, x)
    if name == "pow" and isinstance(given["exponent"], int | float) and given["exponent"] == 2:
        return _product(torch.mul, x, x)
    real, imaginary = _parts(x)
    if name == "abs":
        return torch.hypot(real, imaginary)
    if name == "angle":
        return torch.atan2(imaginary, real)
    if name in ("_conj", "conj_physical", "_conj_physical"):
        return _joined(real, -imaginary)
    if name == "exp":
        return _of_elements("polar", {"abs": real.exp(), "angle": imaginary})
    if name == "sgn":
        size = torch.hypot(real, imaginary)
        return _quotient(x, size.masked_fill(size == 0, 1))
    return None


def in_real_ops(op: Any, name: str, arguments: dict[str, Any], form: Form) -> Any:
    """A tensor or a Complex, or None if it has no such form."""
    given = {**defaults_of(op), **arguments}
    x: Any = given.get("self")
    if "out" in given:
        return None
    if name in TRANSFORMS:
        return (_stft if name == "stft" else _istft)(op, given, form)
    if name.startswith("_fft_"):
        return _fft(name, given, form)
    if name in ("view_as_complex", "view_as_real"):
        return aten.alias(x.pairs) if isinstance(x, Complex) else Complex(aten.alias(x))
    if name in ("clone", "pad", "constant_pad_nd"):
        if name == "clone":
            return Complex(x.pairs.clone())
        if given.get("mode", "constant") == "constant" and not given["value"]:
            return Complex(F.pad(x.pairs, [0, 0, *given["pad"]]))
    if name in ("zeros_like", "empty_like", "new_zeros", "new_empty"):
        dtype = given["dtype"] or x.pairs.dtype.to_complex()
        shape = given.get("size", x.pairs.shape[:-1] if isinstance(x, Complex) else x.shape)
        zeros = torch.zeros((*shape, *[2] * dtype.is_complex), dtype=dtype.to_real())
        return Complex(zeros) if dtype.is_complex else zeros
    if isinstance(x, Complex) and (pairs := _view(op, name, arguments)) is not None:
        return Complex(pairs)
    if name in _LINEAR or name in ("pad", "constant_pad_nd"):
        if isinstance(given.get("alpha"), complex) or given.get("dtype"):
            return None
        operands = {k for k in _OPERANDS & set(arguments) if arguments[k] is not None}
        results = [op(**arguments | {k: _part(arguments[k], i) for k in operands}) for i in (0, 1)]
        return _joined(*results)
    if name == "einsum" and len(given["tensors"]) == 2:
        return _product(lambda *pair: torch.einsum(given["equation"], *pair), *given["tensors"])
    if name in _PRODUCTS - {"einsum"}:
        return _product(getattr(torch, name), *arguments.values())
    return _of_elements(name, given)
