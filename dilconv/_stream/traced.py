"""The blueprint of a stream that is made from a model."""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._engine import nesting
from dilconv._ops.arguments import ArgumentError
from dilconv._runtime import private
from dilconv._runtime.library import native
from dilconv._stream import fusion, schedule, words
from dilconv._stream.blueprint import Blueprint, Row
from dilconv._stream.builder import with_settings
from dilconv._stream.graph import NotStreamable, replaced
from dilconv._stream.lowering import lower
from dilconv._stream.steps import Kind, Port, Setting, Step
from dilconv._stream.survey import Survey


class Traced(Blueprint):
    def __init__(self, survey: Survey, steady_noise: bool = False) -> None:
        """With `steady_noise`, every draw is a half."""
        _, examples, axes = survey.call
        builder, self._leaves, self._structure, self._dtype = lower(survey)
        fusion.fuse(builder)
        self._steps, self.lengths, self._settings = builder.steps, builder.lengths, builder.settings
        self._widths = [signal.width for signal in builder.signals]
        self._held = {
            i: s.value for i, s in enumerate(builder.signals) if isinstance(s.value, Setting)
        }
        noises = [step for step in self._steps if step.kind == Kind.NOISE]
        self.has_noise = bool(noises)
        seeds = (
            None
            if steady_noise
            else {s: int(torch.randint(1 << 62, (), device="cpu")) for s in noises}
        )
        self._program = words.program(builder, self._dtype, seeds)
        for step in self._steps:
            step.parts = step.details = ()  # the words hold them now

        inputs = [
            x if axis is None else Port(replaced(x.shape, axis, -1), x.dtype)
            for x, axis in zip(examples, axes, strict=True)
        ]
        outputs = [leaf for leaf in self._leaves if isinstance(leaf, Port)]
        names = [(0, "")] * self.lengths.inputs, ("",) * len(outputs)
        functions = [
            (functools.partial(step.compute, self._dtype), step.tap_count)
            for step in self._steps
            if step.compute
        ]
        data = [words.encoded((0, 0, 0, "")), self._program, words.encoded(([], [], names))]
        try:
            model = native.StreamModel(b"".join(data), functions)
        except ArgumentError as error:
            why = str(error).partition(": ")[2]
            raise NotStreamable(f"cannot stream the model: it is past a limit: {why}") from None
        super().__init__(model, inputs, outputs, self._structure.is_leaf())

    def _constants(self, inputs: dict[int, Any]) -> list[Tensor]:
        """The frame of each constant signal that follows from the inputs without a time axis."""
        values: list[Tensor] = []
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for setting in self._settings:
                if isinstance(setting, int):
                    values.append(inputs[setting])
                else:
                    function, arguments = setting
                    values.append(function(*with_settings(arguments, lambda s: values[s.place])))
        return [values[held.place] for held in self._held.values()]

    def adopt(self, state: Any, settings: dict[int, Any]) -> None:
        frames = [words.dense(value, self._dtype) for value in self._constants(settings)]
        for signal, frame in zip(self._held, frames, strict=True):
            state.set(signal, frame.data_ptr())

    def nest(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Port) else leaf for leaf in self._leaves]
        return private.pytree.tree_unflatten(leaves, self._structure)

    def _native_program(self) -> bytes:
        for step in self._steps:
            if step.compute:
                raise ArgumentError(
                    f"cannot save {step.layer or 'the model'}: {step.ops[0]} has no native step, "
                    "so the stream runs it through torch"
                )
        return self._program

    def _derivation(self, positions: Sequence[int]) -> bytes:
        """`_constants` as a stream of its own, whose moments are values of the settings."""

        def constants(*settings: Tensor) -> list[Tensor]:
            values = self._constants(dict(zip(positions, settings, strict=True)))
            return [value.to(self._dtype) for value in values]

        def moment_by_moment(*settings: Tensor) -> list[Tensor]:
            return torch.vmap(constants)(*settings) if self._held else list(settings)

        examples = [torch.stack([self.examples[position]] * 2) for position in positions]
        try:
            return Traced(Survey(moment_by_moment, examples, [0] * len(examples)))._native_program()
        except ArgumentError as error:
            why = str(error).partition(": ")[2]
            raise ArgumentError(
                f"cannot save what the model computes from its inputs without a time axis: {why}"
            ) from None

    def words(self) -> bytes:
        program, ports = self._native_program(), self.inputs
        tensors = [i for i, p in enumerate(ports) if p or isinstance(self.examples[i], Tensor)]
        settings = [i for i in tensors if ports[i] is None]
        leaves = (torch.empty(0) if isinstance(leaf, Port) else leaf for leaf in self._leaves)
        result = nesting.describe(self._structure, leaves)
        notes = {
            "inputs": {
                "list": [
                    "tensor" if i in tensors else {"value": self.examples[i]}
                    for i in range(len(ports))
                ]
            },
            "result": result,
            "complex": [
                bool(p and p.dtype.is_complex)
                for p in [*(ports[i] for i in tensors), *self.outputs]
            ],
            "steps": self.rows,
        }
        field = -1 if self.receptive_field == math.inf else self.receptive_field
        names = (
            [(i in settings, f"input {i}") for i in tensors],
            tuple(nesting.output_names(result)),
        )
        return b"".join(
            [
                words.encoded((self.latency, field, self.model.shortest, json.dumps(notes))),
                program,
                words.encoded((list(self._held), bool(settings))),
                self._derivation(settings) if settings else b"",
                words.encoded(names),
            ]
        )

    def _settled(self, state: Any, samples: int) -> list[int]:
        """Each output's length after so many samples, with the other inputs in step."""
        inputs = self._steps[: self.lengths.inputs]
        return state.settled([math.ceil(samples * self.lengths.band(s.rows).rate) for s in inputs])

    def first_output(self) -> int:
        """The fewest samples that settle any output."""
        state = self.new_state()
        return bisect.bisect(range(1 << 32), False, key=lambda n: any(self._settled(state, n)))

    @functools.cached_property
    def latency(self) -> int:  # type: ignore[override]
        state, lengths, period = self.new_state(), self.lengths, self.lengths.period()
        paces = [lengths.band(step.rows).rate for step in self._steps if step.kind == Kind.OUTPUT]
        start, latency = period * ((1 << 32) // period + 1), 0  # long after any start
        for samples in range(start, start + period):
            for count, pace in zip(self._settled(state, samples), paces, strict=True):
                # The next output's own samples are all in once this many have come.
                latency = max(latency, samples + 1 - math.ceil((count + 1) / pace))
        return latency

    @functools.cached_property
    def receptive_field(self) -> int | float:  # type: ignore[override]
        return schedule.receptive_field(self._steps, self.lengths)

    @functools.cached_property
    def rows(self) -> list[Row]:  # type: ignore[override]
        written = {step.result for step in self._steps}

        def row(step: Step) -> Row:
            read = [source for source in step.sources if source.signal in written]
            widths = "+".join(str(self._widths[source.signal]) for source in read)
            parts = [f"{widths or '-'} -> {self._widths[step.result] if step.result >= 0 else '-'}"]
            if read and len(taps := read[0].taps) > 1:
                parts.append(f"{len(taps)} taps over {taps[-1] - taps[0] + 1}")
            parts.append(f"rate {self.lengths.band(step.rows).rate * step.frames}")
            layer = step.layer.rpartition(" (")[0].removeprefix("the model")
            return layer, "+".join(step.ops), ", ".join(parts), step.kind.name.lower()

        return list(map(row, self._steps))
