"""How a saved model's tensors are nested in its arguments and results, in a form that JSON holds.

A nesting is "tensor", {"value": v} for a number, string or None, {"tuple": [nestings]},
{"list": [nestings]} or {"dict": [[key, nesting], ...]}.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime import private
from dilconv._runtime.host import ArgumentError
from dilconv._runtime.library import native

_PLAIN = bool | int | float | str | None


def _plain(value: Any) -> Any:
    if not isinstance(value, _PLAIN):
        raise ArgumentError(
            f"cannot save {value!r} among a model's arguments, results or their keys: "
            "beside tensors, a file holds numbers, strings and None"
        )
    return value


def describe(spec: Any, leaves: Iterator[Any]) -> Any:
    """Of one of torch's tree specs. A file holds no classes, so each becomes a dict or a tuple."""
    if spec.is_leaf():
        leaf = next(leaves)
        return "tensor" if isinstance(leaf, Tensor) else {"value": _plain(leaf)}
    parts = [describe(child, leaves) for child in spec.children()]
    is_mapping = isinstance(spec.type, type) and issubclass(spec.type, Mapping)
    is_record = is_mapping or dataclasses.is_dataclass(spec.type)
    # The keys are the context itself, or else its first list.
    contexts = [spec.context, *spec.context] if is_record and isinstance(spec.context, list) else []
    for keys in contexts:
        is_list = isinstance(keys, list) and not any(isinstance(key, list) for key in keys)
        if is_list and len(keys) == len(parts):
            return {"dict": [[_plain(key), part] for key, part in zip(keys, parts, strict=True)]}
    return {"list" if spec.type is list else "tuple": parts}


def paths(nesting: Any) -> list[list[Any]]:
    """The keys and positions that lead to each tensor."""
    if nesting == "tensor":
        return [[]]
    return [[key, *path] for key, part in _parts(nesting).items() for path in paths(part)]


def output_names(nesting: Any) -> list[str]:
    """As the C interface gives them."""
    return [
        ".".join(map(str, path)) if path and isinstance(path[0], str) else f"output{number}"
        for number, path in enumerate(paths(nesting))
    ]


def _parts(nesting: Any) -> dict[Any, Any]:
    if "dict" in nesting:
        return dict(nesting["dict"])
    return dict(enumerate(nesting.get("tuple", nesting.get("list", []))))


def build(nesting: Any, tensors: Iterator[Any]) -> Any:
    """Raises ValueError or TypeError on what is no nesting."""
    match nesting:
        case "tensor":
            for tensor in tensors:
                return tensor
        case {"value": value}:
            return value
        case {"tuple": parts}:
            return tuple(build(part, tensors) for part in parts)
        case {"list": parts}:
            return [build(part, tensors) for part in parts]
        case {"dict": parts}:
            return {key: build(part, tensors) for key, part in parts}
    raise ValueError("the nesting does not fit the tensors")


def _check_readable(x: Any, name: str) -> None:
    """The engine is given bare addresses."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    is_dense = x.layout == torch.strided and not x.is_nested
    if not (x.is_cpu and is_dense and str(x.dtype).removeprefix("torch.") in native.DTYPES):
        raise ArgumentError(
            f"{name} must be a dense, real tensor on the CPU, "
            f"got {x.dtype}, {x.layout}, on {x.device}"
        )
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    is_inside = (last + 1) * x.itemsize <= x.untyped_storage().nbytes()
    if x.numel() and not (is_inside and private.storage_address(x)):
        raise ArgumentError(f"{name} has no data, or does not lie inside its storage")


def flatten(nesting: Any, value: Any, name: str) -> list[Tensor]:
    """The tensors in a value that is nested so. Errors call the value `name`."""
    if nesting == "tensor":
        _check_readable(value, name)
        return [value]
    if "value" in nesting:
        if not isinstance(value, _PLAIN) or value != nesting["value"]:
            raise ArgumentError(
                f"{name} must be {nesting['value']!r}, as when it was exported, got {value!r}"
            )
        return []
    parts = _parts(nesting)
    if "dict" in nesting:
        if not isinstance(value, Mapping) or set(value) != set(parts):
            got = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise TypeError(f"{name} must be a dict with the keys {list(parts)}, got {got}")
    elif not isinstance(value, tuple | list) or len(value) != len(parts):
        found = len(value) if isinstance(value, tuple | list) else type(value).__name__
        raise TypeError(f"{name} must be a sequence of {len(parts)}, got {found}")
    return [x for key, part in parts.items() for x in flatten(part, value[key], f"{name}[{key!r}]")]
