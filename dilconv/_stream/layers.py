"""Recurrent layers and noise, as the tracer records them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._stream.spellings import Form
from dilconv._stream.steps import CELLS

_NOISES = {"randn", "randn_like", "normal", "rand", "rand_like", "uniform", "bernoulli"}


def recurrent(name: str, arguments: dict[str, Any], form: Form) -> tuple[Tensor, ...] | None:
    """Each layer and direction is a linear layer, and then a recurrence. None if it is packed."""
    if name not in CELLS or "input" not in arguments:
        return None
    x, states, weights = arguments["input"], arguments["hx"], iter(arguments["params"])
    results, memories = states if name == "lstm" else (states, states)
    x = x.transpose(0, 1) if arguments["batch_first"] else x
    directions = (False, True)[: 1 + arguments["bidirectional"]]
    for layer in range(arguments["num_layers"]):
        if layer and arguments["train"]:
            x = F.dropout(x, arguments["dropout"])
        parts = []
        for backwards in directions:
            entry, weight = next(weights), next(weights)
            entry_bias, bias = (next(weights) if arguments["has_biases"] else None for _ in "ab")
            index = layer * len(directions) + backwards
            given = {
                "self": F.linear(x, entry, entry_bias),
                "result": results[index],
                "memory": memories[index],
                "weight": weight,
                "bias": bias,
                "projection": next(weights) if results.shape[2] != memories.shape[2] else None,
                "cell": name,
                "backwards": backwards,
            }
            parts.append(form("recurrence", given, (*x.shape[:2], results.shape[2]), x.dtype))
        x = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
    finals = [
        form("final_state", {"self": x}, state.shape, x.dtype)
        for state in (results, memories)[: 1 + (name == "lstm")]
    ]
    return x.transpose(0, 1) if arguments["batch_first"] else x, *finals


def noise(name: str, arguments: dict[str, Any], form: Form) -> Tensor | None:
    """A standard draw, scaled and shifted."""
    kind, like = name.removesuffix("_"), arguments.get("self")
    if kind not in _NOISES or "out" in arguments:
        return None
    tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
    shape = arguments.get("size") or torch.broadcast_shapes(*(x.shape for x in tensors))
    dtype = arguments.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
    if dtype.is_complex:
        return None
    is_normal = kind in ("randn", "randn_like", "normal")
    real = dtype if dtype.is_floating_point else torch.float32
    draws = form("noise", {"is_uniform": not is_normal}, shape, real)
    if kind == "normal":
        draws = draws * arguments.get("std", 1) + arguments.get("mean", 0)
    elif kind == "uniform":
        low, high = arguments.get("from", 0), arguments.get("to", 1)
        draws = draws * (high - low) + low
    elif kind == "bernoulli":
        chance: Any = arguments.get("p", 0.5 if kind != name else like)
        draws = (draws < chance).to(dtype)
    return draws if like is None or kind == name else like.copy_(draws)
