"""The Stream that users hold."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError
from dilconv._runtime import private
from dilconv._runtime.explain import FixedSteps
from dilconv._stream.blueprint import Blueprint, Loaded, kept


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu or value.layout != torch.strided:
        raise ArgumentError(
            f"{name} must be a dense tensor on the CPU, where streams run; "
            f"got {value.dtype}, {value.layout}, on {value.device}"
        )
    if value.numel() and not value.untyped_storage().nbytes():
        raise ArgumentError(f"{name} has had its storage freed")


def _refuse_tracers() -> None:
    """They would record the allocation of a result, and nothing that fills it."""
    keys = private.dispatch_mode_keys.PROXY, private.dispatch_mode_keys.FAKE
    if private.is_jit_tracing() or any(map(private.dispatch_mode, keys)):
        raise RuntimeError(
            "a Stream cannot be traced or exported, since it keeps state outside torch. "
            "dilconv.save writes it to a file"
        )


class Stream(FixedSteps):
    """A model that takes its input a chunk at a time. `dilconv.stream` makes one.

    Call it with one chunk of each input. It returns every output sample that is now settled.
    """

    def __init__(self, blueprint: Blueprint, state: Any = None) -> None:
        self._blueprint = blueprint
        self._state = blueprint.new_state() if state is None else state
        # By position: the inputs without a time axis, as last given. None until they are.
        self._settings: dict[int, Any] | None = None
        self._takes_as_is = blueprint.takes_as_is
        self._lock = threading.Lock()  # the engine runs without the GIL

    @property
    def latency(self) -> int:
        """How many input samples past an output's own time it waits for: 0 if causal."""
        return self._blueprint.latency

    @property
    def receptive_field(self) -> int | float:
        """How many input samples an output sample spans. Infinite after a running sum or an RNN."""
        return self._blueprint.receptive_field

    def __call__(self, *chunks: Any) -> Any:
        if private.is_jit_tracing() or private.dispatch_mode_count():
            _refuse_tracers()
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
                chunk = chunk.resolve_conj().resolve_neg()
                chunks.append(torch.view_as_real(chunk) if chunk.is_complex() else chunk)
        before = self._settings
        try:
            self._follow_settings(inputs)
            results = self._state.feed(tuple(chunks))
            if results is None:
                raise ArgumentError("a chunk must be a tensor whose data can be read")
        except BaseException:
            if before is not None and self._settings is not before:
                self._adopt(before)
            self._settings = before
            raise
        return results

    def _name(self, position: int) -> str:
        return "the chunk" if len(self._blueprint.inputs) == 1 else f"input {position}"

    def _check(self, position: int, x: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
        check_tensor(self._name(position), x)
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
        examples = self._blueprint.examples
        changed = self._settings is None and bool(examples)
        for position, old in (self._settings or examples).items():
            new = inputs[position]
            if isinstance(old, Tensor):
                self._check(position, new, old.shape, old.dtype)
                changed = changed or not torch.equal(new, old)
            elif isinstance(new, Tensor) or new != old:
                raise ArgumentError(
                    f"{self._name(position)} is no tensor, so it must stay {old!r}, got {new!r}"
                )
        if changed:
            self._adopt({position: kept(inputs[position]) for position in examples})

    def _adopt(self, settings: dict[int, Any]) -> None:
        self._blueprint.adopt(self._state, settings)
        self._settings = settings

    def flush(self) -> Any:
        """What remains if the signal ends here. The next chunk starts a new signal."""
        _refuse_tracers()
        with self._lock:
            return self._blueprint.structured(self._state.flush())

    def reset(self) -> None:
        """Drops the signal so far."""
        with self._lock:
            self._state.reset()

    def clone(self) -> Stream:
        """An independent stream at the same point, which shares the weights."""
        with self._lock:
            twin = Stream(self._blueprint, self._state.clone())
            twin._settings = self._settings
            return twin

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Stream:
        return self.clone()

    def __reduce__(self) -> Any:
        raise TypeError("a Stream cannot be pickled. Use dilconv.save, or save its model instead")

    def __repr__(self) -> str:
        return f"Stream(latency={self.latency}, receptive_field={self.receptive_field})"

    def _steps(self) -> list[tuple[str, str, str, str, str]]:
        """For `explain`: each step's layer, ops, problem, algorithm and variant."""
        isa = self._blueprint.isa
        return [(*row, "" if row[-1] == "torch" else isa) for row in self._blueprint.rows]

    def _words(self) -> bytes:
        """The stream at the start of a signal, as csrc/engine/stream.h reads it."""
        return self._blueprint.words()

    @staticmethod
    def _from_words(data: bytes) -> Stream:
        return Stream(Loaded(bytes(data)))
