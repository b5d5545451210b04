"""Everything about a stream that its clones share."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dilconv._runtime.library import native
from dilconv._runtime.options import options
from dilconv._stream import fusion, schedule
from dilconv._stream.builder import with_settings
from dilconv._stream.graph import replaced
from dilconv._stream.lowering import Port, lower
from dilconv._stream.steps import Fixed, Kind, Setting, Signal, Step
from dilconv._stream.survey import Survey


class Blueprint:
    def __init__(self, survey: Survey, examples: Sequence[Any], axes: Sequence[int | None]) -> None:
        builder, self._leaves, self._structure, self.dtype = lower(survey, examples, axes)
        fusion.fuse(builder)
        self.inputs = [
            None if axis is None else Port(replaced(x.shape, axis, -1), axis, x.dtype)
            for x, axis in zip(examples, axes, strict=True)
        ]
        self.outputs = [leaf for leaf in self._leaves if isinstance(leaf, Port)]
        self.returns_as_is = self._structure.is_leaf() and self.outputs[0].dtype == self.dtype
        self.isa, self.steps, self.lengths = options.isa, builder.steps, builder.lengths
        self.widths = [signal.width for signal in builder.signals]
        self.shortest = 0  # that a signal may be
        self._joins, self._settings = builder.joins, builder.settings
        self._held = {
            i: s.value for i, s in enumerate(builder.signals) if isinstance(s.value, Setting)
        }

        program = native.StreamProgram(self.dtype == torch.float64)
        for rule in self.lengths.rules:
            program.add_rule(rule)
        used = sorted({part.matrix for step in self.steps for part in step.parts})
        for index in used:
            matrix = self._dense(builder.matrices[index])
            program.add_matrix(matrix.data_ptr(), len(matrix) - 1, matrix.shape[1])
        size = self.dtype.itemsize
        weight_bytes = size * sum(builder.matrices[index].numel() for index in used)
        capacities = schedule.capacities(builder, size, weight_bytes)
        builder.signals[0] = Signal(max(self.widths), torch.zeros(max(self.widths)))
        for index, (width, value) in enumerate(builder.signals):
            if index in capacities:
                program.add_signal(width, capacities[index], 0)
            else:  # a constant, or a signal that fusion did away with
                frame = self._dense(torch.zeros(1) if value is None else value)
                program.add_signal(frame.numel(), 0, frame.data_ptr())
        renumbered = {index: new for new, index in enumerate(used)}
        for step in self.steps:
            parts = [part._replace(matrix=renumbered[part.matrix]) for part in step.parts]
            compute = step.compute and functools.partial(step.compute, self.dtype)
            program.add_step(dataclasses.replace(step, parts=parts, compute=compute))
        empty = functools.partial(torch.empty, dtype=self.dtype, device=torch.device("cpu"))
        self.new_state = functools.partial(native.StreamState, program, self.dtype, empty)

    def _dense(self, value: Fixed) -> Tensor:
        tensor = value.example if isinstance(value, Setting) else value
        return tensor.detach().to(self.dtype).resolve_neg().contiguous()

    def constants(self, inputs: dict[int, Any]) -> dict[int, Tensor]:
        """The frame of each constant signal that follows from the inputs without a time axis."""
        values: list[Tensor] = []
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for setting in self._settings:
                if isinstance(setting, int):
                    values.append(inputs[setting])
                else:
                    function, arguments = setting
                    values.append(function(*with_settings(arguments, lambda s: values[s.place])))
        return {signal: self._dense(values[held.place]) for signal, held in self._held.items()}

    def structured(self, tensors: Sequence[Tensor]) -> Any:
        """The model's result, from one tensor for each output."""
        remaining = iter(tensors)
        leaves = [
            next(remaining).to(leaf.dtype) if isinstance(leaf, Port) else leaf
            for leaf in self._leaves
        ]
        return pytree.tree_unflatten(leaves, self._structure)

    def mismatch(self, received: Sequence[int]) -> str | None:
        """Why a signal cannot end at these lengths."""
        if received[0] < self.shortest:
            return f"the model treats short signals apart, so the stream needs {self.shortest}"
        values = self.lengths.evaluate(received)
        for pair, layer in self._joins.items():
            first, second = (values[length.rule] + length.plus for length in pair)
            if first != second and max(first, second) > 0:
                return f"{layer} would meet signals of {first} and {second} samples"
        return None

    def _settled(self, state: Any, samples: int) -> list[int]:
        """Each output's length after so many samples, with the other inputs in step."""
        inputs = self.steps[: self.lengths.inputs]
        return state.settled([math.ceil(samples * self.lengths.band(s.rows).rate) for s in inputs])

    def first_output(self) -> int:
        """The fewest samples that settle any output."""
        state = self.new_state()
        return bisect.bisect(range(1 << 40), False, key=lambda n: any(self._settled(state, n)))

    @functools.cached_property
    def latency(self) -> int:
        state, lengths, period = self.new_state(), self.lengths, self.lengths.period()
        paces = [lengths.band(step.rows).rate for step in self.steps if step.kind == Kind.OUTPUT]
        start, latency = period << 24, 0  # long after any start
        for samples in range(start, start + period):
            for count, pace in zip(self._settled(state, samples), paces, strict=True):
                # The next output's own samples are all in once this many have come.
                latency = max(latency, samples + 1 - math.ceil((count + 1) / pace))
        return latency

    @functools.cached_property
    def receptive_field(self) -> int | float:
        return schedule.receptive_field(self.steps, self.lengths)

    def describe(self, step: Step) -> str:
        written = {each.result for each in self.steps}
        read = [source for source in step.sources if source.signal in written]
        widths = "+".join(str(self.widths[source.signal]) for source in read)
        words = [f"{widths or '-'} -> {self.widths[step.result] if step.result >= 0 else '-'}"]
        if read and len(read[0].taps) > 1:
            words.append(f"{len(read[0].taps)} taps over {read[0].taps[-1] - read[0].taps[0] + 1}")
        return ", ".join([*words, f"rate {self.lengths.band(step.rows).rate * step.frames}"])
