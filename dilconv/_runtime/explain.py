"""Reports which kernel runs for each op of a model or function."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import torch

from dilconv._rewrite import conversion
from dilconv._runtime import planning as _planning
from dilconv._runtime.table import format_table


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

    def _cells(self) -> dict[str, str]:
        return {
            "layer": self.layer,
            "op": self.op,
            "problem": self.problem,
            "algorithm": f"{self.algorithm} {self.variant}".strip(),
            "timings": ", ".join(f"{name} {s * 1e3:.3g} ms" for name, s in self.timings.items()),
            "declined": "; ".join(f"{name}: {why}" for name, why in self.declined.items()),
        }


class Report(Sequence[Row]):
    """The kernel calls in order. `unconverted` says which layers torch ran, and why."""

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
        lines = [table or "No dilconv op ran."]
        if self.unconverted:
            lines += ["", "Left to torch:"]
            lines += [f"  {name or '(model)'}: {why}" for name, why in self.unconverted.items()]
        return "\n".join(lines)


def _unconverted(layers: dict[str, torch.nn.Module]) -> dict[str, str]:
    reasons = {}
    for name, layer in layers.items():
        if conversion.stock_class(layer) and not conversion.is_converted(layer):
            method = conversion.own_method(layer)
            why = f"has its own {method}" if method else "is not converted"
            reasons[name] = f"{type(layer).__name__} {why}"
    return reasons


@contextlib.contextmanager
def _naming(
    name: str, layer: torch.nn.Module, choices: list[_planning.Choice], names: dict[int, str]
) -> Iterator[None]:
    """Fills `names` at the position of each choice that is recorded while `layer` runs."""
    start = 0

    def before(*_: object) -> None:
        nonlocal start
        start = len(choices)

    def after(*_: object) -> None:
        names.update(dict.fromkeys(range(start, len(choices)), name))

    with layer.register_forward_pre_hook(before), layer.register_forward_hook(after):
        yield


def explain(model_or_function: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Calls it once and reports, per op, the problem, the algorithm and why others declined.

    To see the gradient passes too, give a function that calls `backward()`.
    """
    if not callable(model_or_function):
        raise TypeError(
            f"explain needs a model or function, got {type(model_or_function).__name__}"
        )
    is_model = isinstance(model_or_function, torch.nn.Module)
    layers = dict(model_or_function.named_modules()) if is_model else {}  # type: ignore[attr-defined]
    names: dict[int, str] = {}
    with _planning.recording() as choices, contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            if conversion.is_converted(layer) or isinstance(layer, conversion.FUSED_LAYERS):
                hooks.enter_context(_naming(name, layer, choices, names))
        model_or_function(*inputs, **keywords)
    rows = [
        Row(
            names.get(i, ""), c.op, c.problem, c.algorithm, c.variant, {**c.refusals}, {**c.timings}
        )
        for i, c in enumerate(choices)
    ]
    return Report(rows, _unconverted(layers))
