"""Reports which kernel runs for each op of a model or function."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import torch

from dilconv._runtime import planning as _planning
from dilconv._runtime.table import format_table
from dilconv._runtime.torch_calls import TorchCall, Watcher, why_unconverted
from dilconv._runtime.torch_layers import STOCK_CLASSES, is_converted

TORCH = "torch"  # the algorithm of a call that never reached dilconv


@dataclasses.dataclass(frozen=True)
class Row:
    """One kernel call."""

    layer: str  # its name in the model, or empty
    op: str
    problem: str
    algorithm: str
    variant: str
    declined: dict[str, str]  # why each other algorithm did not take the problem
    timings: dict[str, float]  # the autotuner's seconds, when it ran
    reason: str = ""  # why torch ran it, if it did
    remedy: str = ""  # what would bring it to dilconv's kernels

    def _cells(self) -> dict[str, str]:
        return {
            "layer": self.layer,
            "op": self.op,
            "problem": self.problem,
            "algorithm": f"{self.algorithm} {self.variant}".strip(),
            "timings": ", ".join(f"{name} {s * 1e3:.3g} ms" for name, s in self.timings.items()),
            "declined": "; ".join(f"{name}: {why}" for name, why in self.declined.items()),
            "reason": self.reason,
            "remedy": self.remedy,
        }


class Report(Sequence[Row]):
    """The kernel calls in order. `unconverted` has the layers left to torch, run or not."""

    def __init__(self, rows: list[Row], unconverted: dict[str, str]) -> None:
        self._rows = rows
        self.unconverted = unconverted

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        cells = [row._cells() for row in self]
        used = [name for name in cells[0] if any(row[name] for row in cells)] if cells else []
        table = format_table([{name: row[name] for name in used} for row in cells])
        lines = [table] if table else []
        if all(row.algorithm == TORCH for row in self):
            lines += ["No dilconv op ran."]
        if self.unconverted:
            lines += ["", "Left to torch:"]
            lines += [f"  {name or '(model)'}: {why}" for name, why in self.unconverted.items()]
        return "\n".join(lines)


class FixedSteps(abc.ABC):
    """Something that runs the same steps on every call, and so can be explained without one."""

    @abc.abstractmethod
    def _steps(self) -> Iterable[tuple[str, str, str, str, str]]:
        """The layer, op, problem, algorithm and variant of each."""


def _our_row(layer: str, choice: _planning.Choice) -> Row:
    refusals = {**choice.refusals}
    facts = choice.op, choice.problem, choice.algorithm, choice.variant
    row = Row(choice.layer or layer, *facts, refusals, {**choice.timings}, choice.reason)
    if row.algorithm != "vendor":
        return row
    reason = "it won the autotuner's race" if row.timings else "dilconv passed it to torch's kernel"
    remedy = "options.vendor = False demands a native kernel, or says why there is none"
    return dataclasses.replace(row, reason=reason, remedy=remedy)


def _torch_row(call: TorchCall) -> Row:
    return Row(call.layer, call.op, call.problem, TORCH, "", {}, {}, call.reason, call.remedy)


def explain(model_or_function: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Calls it once and reports, per op, the problem, the algorithm and why others declined.

    A convolution or pool that torch ran has a row too, with the reason and the remedy.
    To see the gradient passes too, give a function that calls `backward()`.
    A stream is not called: its rows are the steps that every chunk runs.
    """
    if isinstance(model_or_function, FixedSteps):
        return Report([Row(*step, {}, {}) for step in model_or_function._steps()], {})
    if not callable(model_or_function):
        raise TypeError(
            f"explain needs a model or function, got {type(model_or_function).__name__}"
        )
    is_model = isinstance(model_or_function, torch.nn.Module)
    layers = model_or_function.named_modules() if is_model else ()  # type: ignore[attr-defined]
    names = {layer: name for name, layer in layers}
    with _planning.recording() as choices, Watcher(names, choices) as watcher:
        model_or_function(*inputs, **keywords)
    placed = [(call.position, _torch_row(call)) for call in watcher.calls]
    placed += [(i, _our_row(watcher.layers.get(i, ""), c)) for i, c in enumerate(choices)]
    unconverted = {
        name: why_unconverted(layer)[0]
        for layer, name in names.items()
        if isinstance(layer, STOCK_CLASSES) and not is_converted(layer)
    }
    return Report([row for _, row in sorted(placed, key=lambda pair: pair[0])], unconverted)
