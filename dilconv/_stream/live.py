"""`dilconv.stream`, and the Stream that it returns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError, integer, is_sequence
from dilconv._runtime.explain import FixedSteps

if TYPE_CHECKING:
    from dilconv._stream.blueprint import Blueprint


def _check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu or value.layout != torch.strided or value.is_complex():
        raise ArgumentError(
            f"{name} must be a dense, real tensor on the CPU, where streams run; "
            f"got {value.dtype}, {value.layout}, on {value.device}"
        )
    if value.numel() and not value.untyped_storage().nbytes():
        raise ArgumentError(f"{name} has had its storage freed")


def _kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


class Stream(FixedSteps):
    """A model that takes its input a chunk at a time. `dilconv.stream` makes one.

    Call it with one chunk of each input. It returns every output sample that is now settled.
    """

    def __init__(self, blueprint: Blueprint, state: Any, settings: dict[int, Any]) -> None:
        self._blueprint = blueprint
        self._state = state
        self._settings = settings  # by position: the inputs without a time axis, as last given
        self._takes_as_is = all(port and port.dtype == blueprint.dtype for port in blueprint.inputs)
        self._lock = threading.Lock()  # the engine runs without the GIL

    @property
    def latency(self) -> int:
        """How many input samples past an output's own time it waits for: 0 if causal."""
        return self._blueprint.latency

    @property
    def receptive_field(self) -> int | float:
        """How many input samples an output sample spans. Infinite after a `cumsum` over time."""
        return self._blueprint.receptive_field

    def __call__(self, *chunks: Any) -> Any:
        with self._lock:
            results = self._state.feed(chunks) if self._takes_as_is else None
            if results is None:
                results = self._check_and_feed(chunks)
        return results[0] if self._blueprint.returns_as_is else self._blueprint.structured(results)

    def _check_and_feed(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        blueprint, chunks = self._blueprint, []
        if len(inputs) != len(blueprint.inputs):
            raise TypeError(f"the stream takes {len(blueprint.inputs)} inputs, got {len(inputs)}")
        for position, (chunk, port) in enumerate(zip(inputs, blueprint.inputs, strict=True)):
            if port is not None:
                self._check(position, chunk, port.shape, port.dtype)
                chunks.append(chunk.to(blueprint.dtype).resolve_neg())
        before = self._settings
        try:
            self._follow_settings(inputs)
            results = self._state.feed(tuple(chunks))
            if results is None:
                raise ArgumentError("a chunk must be a tensor whose data can be read")
        except BaseException:
            if self._settings is not before:
                self._adopt(before)
            raise
        return results

    def _name(self, position: int) -> str:
        return "the chunk" if len(self._blueprint.inputs) == 1 else f"input {position}"

    def _check(self, position: int, x: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
        _check_tensor(self._name(position), x)
        fits = x.dim() == len(shape) and all(
            n in (-1, size) for n, size in zip(shape, x.shape, strict=True)
        )
        if not fits or x.dtype != dtype:
            sizes = ", ".join("any length" if size < 0 else str(size) for size in shape)
            raise ArgumentError(
                f"{self._name(position)} must be {dtype} of shape ({sizes}), as the example is, "
                f"got {x.dtype} of shape {tuple(x.shape)}"
            )

    def _follow_settings(self, inputs: Sequence[Any]) -> None:
        """Takes up any change in the inputs without a time axis."""
        changed = False
        for position, old in self._settings.items():
            new = inputs[position]
            if isinstance(old, Tensor):
                self._check(position, new, old.shape, old.dtype)
                changed = changed or not torch.equal(new, old)
            elif isinstance(new, Tensor) or new != old:
                raise ArgumentError(
                    f"{self._name(position)} is no tensor, so it must stay {old!r}, got {new!r}"
                )
        if changed:
            self._adopt({position: _kept(inputs[position]) for position in self._settings})

    def _adopt(self, settings: dict[int, Any]) -> None:
        for signal, frame in self._blueprint.constants(settings).items():
            self._state.set(signal, frame.data_ptr())
        self._settings = settings

    def flush(self) -> Any:
        """What remains if the signal ends here. The next chunk starts a new signal."""
        with self._lock:
            received = self._state.received()
            if not any(received):
                self._state.reset()
                ports = self._blueprint.outputs
                return self._blueprint.structured(
                    [torch.empty([max(n, 0) for n in p.shape], dtype=p.dtype) for p in ports]
                )
            if why := self._blueprint.mismatch(received):
                totals = " and ".join(map(str, received))
                raise ArgumentError(
                    f"the signal cannot end after {totals} samples: {why}. "
                    "Feed it more, or call reset()"
                )
            return self._blueprint.structured(self._state.flush())

    def reset(self) -> None:
        """Drops the signal so far."""
        with self._lock:
            self._state.reset()

    def clone(self) -> Stream:
        """An independent stream at the same point, which shares the weights."""
        with self._lock:
            return Stream(self._blueprint, self._state.clone(), self._settings)

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Stream:
        return self.clone()

    def __reduce__(self) -> Any:
        raise TypeError("a Stream holds packed weights and cannot be saved; save its model instead")

    def __repr__(self) -> str:
        return f"Stream(latency={self.latency}, receptive_field={self.receptive_field})"

    def _steps(self) -> list[tuple[str, str, str, str, str]]:
        """For `explain`: each step's layer, ops, problem, algorithm and variant."""
        blueprint = self._blueprint
        return [
            (
                step.layer.rpartition(" (")[0].removeprefix("the model"),
                "+".join(step.ops),
                blueprint.describe(step),
                step.kind.name.lower(),
                "" if step.compute else blueprint.isa,
            )
            for step in blueprint.steps
        ]


def _time_axes(examples: Sequence[Any], dim: Any) -> list[int | None]:
    if not is_sequence(dim):
        dim = [dim if isinstance(x, Tensor) or len(examples) == 1 else None for x in examples]
    if len(dim) != len(examples):
        raise ArgumentError(
            f"dim must have one entry for each of {len(examples)} examples, got {dim}"
        )
    axes: list[int | None] = []
    for position, (example, axis) in enumerate(zip(examples, dim, strict=True)):
        if axis is not None or not isinstance(example, int | float | str | None):
            _check_tensor(f"example {position}", example)
        if axis is not None:
            axis = integer("dim", axis)
            if not -example.dim() <= axis < example.dim() or example.numel() == 0:
                raise ArgumentError(
                    f"example {position} must have an axis {axis} and hold at least one sample, "
                    f"got shape {tuple(example.shape)}"
                )
            axis %= example.dim()
        axes.append(axis)
    if all(axis is None for axis in axes):
        raise ArgumentError("stream needs an example with a time axis")
    return axes


def stream(
    model: Callable[..., Any], *examples: Any, dim: int | Sequence[int | None] | None = -1
) -> Stream:
    """Makes an offline model take its input a chunk at a time, with the same results.

    `examples` are one whole input of the model, and `dim` is their time axis: one integer for all,
    or one entry each, with None for an input that has no time axis. The model is read once, in eval
    mode, and is not changed. If a layer cannot stream, the error names it and says why.
    """
    from dilconv._stream.blueprint import Blueprint
    from dilconv._stream.short_signals import shortest_signal
    from dilconv._stream.survey import Survey

    if not callable(model):
        raise TypeError(f"stream needs a model or function, got {type(model).__name__}")
    axes = _time_axes(examples, dim)
    survey = Survey(model, examples, axes)
    blueprint = Blueprint(survey, examples, axes)
    settings = {i: _kept(x) for i, x in enumerate(examples) if axes[i] is None}
    live = Stream(blueprint, blueprint.new_state(), settings)
    blueprint.shortest = shortest_signal(live, survey)
    return live
