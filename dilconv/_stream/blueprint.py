"""Everything about a stream that its clones share, and how that is read back from words."""

from __future__ import annotations

import abc
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._engine import nesting
from dilconv._ops.arguments import ArgumentError
from dilconv._runtime.library import native
from dilconv._runtime.options import options
from dilconv._stream.steps import Port

Row = tuple[str, str, str, str]  # a step's layer, ops, problem and algorithm


def kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


class Blueprint(abc.ABC):
    latency: int
    receptive_field: int | float
    rows: Sequence[Row]

    def __init__(
        self, model: Any, inputs: Sequence[Any], outputs: Sequence[Port], is_bare: bool
    ) -> None:
        """An input without a time axis is given as an example. A bare result is one tensor."""
        self.model, self.outputs, self.isa = model, outputs, options.isa
        self.inputs = [x if isinstance(x, Port) else None for x in inputs]
        self.examples = {i: kept(x) for i, x in enumerate(inputs) if not isinstance(x, Port)}
        self.takes_as_is = all(port and not port.dtype.is_complex for port in self.inputs)
        self.returns_as_is = is_bare and not outputs[0].dtype.is_complex

    def new_state(self) -> Any:
        cpu = torch.device("cpu")
        return native.StreamState(
            self.model,
            [port.dtype.to_real() for port in self.inputs if port],
            [
                functools.partial(torch.empty, dtype=port.dtype.to_real(), device=cpu)
                for port in self.outputs
            ],
        )

    def structured(self, results: Sequence[Tensor]) -> Any:
        """The model's result, from the engine's."""
        pairs = zip(results, self.outputs, strict=True)
        return self.nest([torch.view_as_complex(x) if p.dtype.is_complex else x for x, p in pairs])

    @abc.abstractmethod
    def nest(self, tensors: Sequence[Tensor]) -> Any: ...

    @abc.abstractmethod
    def adopt(self, state: Any, settings: dict[int, Any]) -> None:
        """Makes the state follow these inputs without a time axis, which are given by position."""

    @abc.abstractmethod
    def words(self) -> bytes: ...


class Loaded(Blueprint):
    def __init__(self, words: bytes) -> None:
        self._words, model = words, native.StreamModel(words, [])
        self.latency = model.latency
        self.receptive_field = math.inf if model.receptive_field < 0 else model.receptive_field
        try:
            notes = json.loads(model.notes)
            self._nesting = notes["result"]
            self.rows = [(str(a), str(b), str(c), str(d)) for a, b, c, d in notes["steps"]]
            described = zip([*model.inputs, *model.outputs], notes["complex"], strict=True)
            ports = [_port(name, shape, is_complex) for (name, shape), is_complex in described]
            outputs, ports = ports[len(model.inputs) :], ports[: len(model.inputs)]
            tensors = (p if -1 in p.shape else torch.zeros(p.shape, dtype=p.dtype) for p in ports)
            inputs = nesting.build(notes["inputs"], tensors)
            remaining = iter(outputs)
            nesting.build(self._nesting, remaining)
            if not isinstance(inputs, list) or [*tensors, *remaining]:
                raise ValueError("they leave a tensor out")
            if sum(isinstance(x, Port | Tensor) for x in inputs) != len(ports):
                raise ValueError("they nest an input")
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise ArgumentError(f"the stream's notes are damaged: {error}") from None
        super().__init__(model, inputs, outputs, self._nesting == "tensor")

    def nest(self, tensors: Sequence[Tensor]) -> Any:
        return nesting.build(self._nesting, iter(tensors))

    def adopt(self, state: Any, settings: dict[int, Any]) -> None:
        tensors = [x.resolve_neg().contiguous() for x in settings.values() if isinstance(x, Tensor)]
        state.follow([x.data_ptr() for x in tensors])

    def words(self) -> bytes:
        return self._words


def _port(name: str, shape: Sequence[int], is_complex: bool) -> Port:
    dtype = getattr(torch, name)
    if not is_complex:
        return Port(tuple(shape), dtype)
    if shape[-1] != 2 or dtype not in (torch.float32, torch.float64):
        raise ValueError("a complex tensor has no two parts")
    return Port(tuple(shape[:-1]), dtype.to_complex())
